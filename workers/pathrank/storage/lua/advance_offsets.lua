-- Records the Kafka offsets that the evaluate role has written to one shard, and detects lost writes.
--
-- Stored layout. The hash <shard>/offsets maps a partition name to the offset below which every record is written.
--
-- KEYS[1]  the shard's offsets hash
-- ARGV[1]  a msgpack array of offset ranges: [partition name, start offset, end offset, is required from offset 0]
-- Reply    [partition name, stored offset] for each range that starts after the stored offset

local TTL_SECONDS = 30 * 86400

local offsets_key = KEYS[1]
local offset_gaps = {}
for _, offset_range in ipairs(cmsgpack.unpack(ARGV[1])) do
  local partition_name, start_offset, end_offset, is_required_from_start = unpack(offset_range)
  local stored_offset = tonumber(redis.call('HGET', offsets_key, partition_name))
  if not stored_offset and is_required_from_start then stored_offset = 0 end
  if stored_offset and stored_offset < start_offset then
    offset_gaps[#offset_gaps + 1] = {partition_name, stored_offset}
  else
    redis.call('HSET', offsets_key, partition_name, string.format('%d', end_offset))
  end
end
redis.call('EXPIRE', offsets_key, TTL_SECONDS)
return offset_gaps
