-- Deletes a register and applies an entry instead, unless the register has changed since it was read.
-- Follows profile_entries.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the register to delete
-- ARGV[3]  the SHA-1 of its expected value
-- ARGV[4]  the entry, in msgpack
-- Reply    nil

profile_key = KEYS[2]
local now, register = tonumber(ARGV[1]), ARGV[2]
open_for_writing(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)
local value = redis_call('HGET', profile_key, register)
if not value or redis.sha1hex(value) ~= ARGV[3] then return end

redis_call('HDEL', profile_key, register)
untrack_register(register, unpack_msgpack(value))
flush_writes()
apply_entries({unpack_msgpack(ARGV[4])}, 1, 1, now, math.huge)
