-- Adds merges to, or removes them from, one agent. Follows profile_updates.lua.
--
-- Stored layout. The set <shard>/merges:<agent_id> holds each merge of which the agent is the source or the target.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  SADD or SREM
-- ARGV[3]  the latest timestamp of the added merges of which the agent is the source, or 0
-- ARGV[4..] the merges
-- Reply    nil

profile_key = KEYS[2]
local now = tonumber(ARGV[1])
open_for_writing(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)
local merges_key = get_agent_key('merges')
redis_call(ARGV[2], merges_key, unpack(ARGV, 4))
moved_until = redis_call('EXISTS', merges_key) == 1 and max(moved_until or 0, tonumber(ARGV[3])) or nil
flush_writes()
set_expiry(max(now, get_latest_timestamp()), now, 'NX')
