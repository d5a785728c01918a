-- Stores a worker's heartbeat with the server's time, so that the workers' clocks do not affect its age.
--
-- KEYS[1]  the hash of heartbeats
-- ARGV[1]  the worker's id
-- ARGV[2]  the encoded heartbeat. The stored value is the time in epoch seconds, a space, and this.
-- ARGV[3]  the TTL of the hash, in seconds

local seconds, microseconds = unpack(redis.call('TIME'))
redis.call('HSET', KEYS[1], ARGV[1], string.format('%s.%06d ', seconds, microseconds) .. ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[3])
