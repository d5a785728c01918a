-- Reads the latest rows of a list in one shard. A row in a list has one field. experiment_common.lua documents the
-- layout.
--
-- KEYS[1]  the shard's key prefix
-- KEYS[2]  the list's sorted set
-- ARGV[1]  the maximum number of rows
-- Reply    the encoded field of each row, newest first. Rows that have expired or are not hashes are omitted.

local key_prefix, list_key = KEYS[1], KEYS[2]
local max_row_count = tonumber(ARGV[1])

local encoded_fields = {}
for _, row_id in ipairs(redis.call('ZRANGE', list_key, 0, max_row_count - 1, 'REV')) do
  local row_values = redis.pcall('HVALS', key_prefix .. 'row:' .. row_id)
  encoded_fields[#encoded_fields + 1] = row_values[1]
end
return encoded_fields
