-- Sets the format of one shard, if it has the expected one.
--
-- KEYS[1]  the shard's progress hash
-- ARGV[1]  the expected format
-- ARGV[2]  the new format
-- Reply    nil

if redis.call('HGET', KEYS[1], 'format') == ARGV[1] then redis.call('HSET', KEYS[1], 'format', ARGV[2]) end
