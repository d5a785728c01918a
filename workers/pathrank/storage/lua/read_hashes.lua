-- Reads several hashes of one shard.
--
-- KEYS   the hashes
-- ARGV   none
-- Reply  the HGETALL reply or the error of each key, in order

local replies = {}
for i, key in ipairs(KEYS) do replies[i] = redis.pcall('HGETALL', key) end
return replies
