-- Reads one page of an agent's merges. Follows profile_common.lua. update_merges.lua documents the set.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the SSCAN cursor
-- Reply    a msgpack array: the next cursor, the merges, and `forgotten_at` if the agent has one

profile_key = KEYS[2]
load_header(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), tonumber(ARGV[1]))
local cursor, merges = unpack(redis_call('SSCAN', get_agent_key('merges'), ARGV[2], 'COUNT', 500))
return pack_msgpack({cursor, merges, forgotten_at > NEVER and forgotten_at or nil})
