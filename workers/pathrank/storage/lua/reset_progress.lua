-- Deletes the offsets and leases of one topic from a shard. write_profiles.lua documents the progress hash.
--
-- KEYS[1]  the shard's progress hash
-- ARGV[1]  the topic kind
-- Reply    nil

local progress_key = KEYS[1]
for _, field in ipairs(redis.call('HKEYS', progress_key)) do
  if field == 'whole_at' or field:match('^[ow](.*)/') == ARGV[1] then redis.call('HDEL', progress_key, field) end
end
