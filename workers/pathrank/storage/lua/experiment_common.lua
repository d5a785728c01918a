-- Fragment: the functions that the scripts which write experiment data share. It follows profile_header.lua and these
-- constants, which experiment_store.py generates from the settings:
--
--   RETENTION_CLASSES      {max_age_seconds, max_bytes} of one shard, by the letter of the retention class
--   TIME_SERIES            {bucket_seconds, bucket_count} of each time series, finest first
--   INDEX_TTL_SECONDS      the TTL of totals and indexes, which outlive every row
--   REPEATED_FIELD_PREFIX  the first character of a repeated field's name
--   MAX_REPEATED_FIELDS    the maximum number of repeated fields in a row
--   MAX_LIST_LENGTH        the maximum number of rows in a list
--
-- KEYS[1]  the shard's key prefix, <shard>/
-- KEYS[2]  the shard's `rows` hash. While a Cluster slot migrates, each of the two nodes has only some of the keys, and
--          both reject a call of which one of several declared keys is missing. KEYS[1] never exists.
-- ARGV[1]  the current time
-- Reply    starts with `key_errors`. A WRONGTYPE error, before any write, if an index of the shard has another type.
--
-- Stored layout. A row id is the agent's digest (16 characters), the letter of the retention class, and the digest of
-- the row's name. These keys follow the prefix:
--
--   row:<id>        hash        The row's encoded fields by name. An encoded field is a header, the counts in msgpack,
--                               and the value. The header holds version, tiebreak, timestamp and oldest timestamp as
--                               doubles, and the byte length of the counts as a uint32.
--   rows            hash        Each row's metadata by id: revision, oldest timestamp, size in bytes and number of
--                               repeated fields as doubles, then the name of its list. It is separate from the row, so
--                               that it outlives the row's TTL.
--   owners          sorted set  The row ids in lexical order, in which each agent's rows are adjacent.
--   ages:<class>    sorted set  The row ids of a retention class, by the timestamp of their latest field.
--   pools           hash        size:<class> is the total size of a retention class in bytes, and floor:<class> is its
--                               watermark, the timestamp up to which rows have been evicted.
--   list:<name>     sorted set  The ids of the latest rows in a list, by timestamp.
--   count:<table>   hash        A table's totals by counter name.
--   count:<table>:<bucket seconds>:<bucket number>
--                   hash        The same for one bucket of a time series.
--   tables          sorted set  The table names, by the timestamp of their latest count.

local redis_call = redis.call
local pack_struct, unpack_struct = struct.pack, struct.unpack

local FIELD_HEADER_FORMAT = '<ddddI'
local FIELD_HEADER_SIZE = 36
local ROW_METADATA_FORMAT = '<dddd'
local ROW_METADATA_SIZE = 32
local RETENTION_CLASS_INDEX = 17
local FINEST_BUCKET_SECONDS = TIME_SERIES[1].bucket_seconds

local key_prefix = KEYS[1]
local now = tonumber(ARGV[1])

local index_types = {rows = 'hash', pools = 'hash', owners = 'zset', tables = 'zset'}
for retention_class in pairs(RETENTION_CLASSES) do index_types['ages:' .. retention_class] = 'zset' end
-- Redis does not undo a script that fails, so a broken index would leave rows that no `forget` event can find.
for index_name, expected_type in pairs(index_types) do
  local actual_type = redis_call('TYPE', key_prefix .. index_name).ok
  if actual_type ~= expected_type and actual_type ~= 'none' then
    local message = string.format('%s%s is a %s, not a %s', key_prefix, index_name, actual_type, expected_type)
    return redis.error_reply('WRONGTYPE ' .. message)
  end
end

-- [key, error message] for each key whose update was skipped.
local key_errors = {}
-- The pending change in bytes, by retention class.
local size_deltas = {}
-- The pending changes to counters, as count_deltas[bucket start][table name][counter name]. They are grouped by the
-- finest bucket before they are written, because a batch has many fields but few tables and buckets.
local count_deltas = {}
-- Whether each table exists or is about to be created, by name.
local is_table_active = {}

-- Lua would format a large number with an exponent, which Redis does not accept as an integer.
local function format_integer(number)
  return string.format('%d', number)
end

-- Returns the result of `operation(key, ...)`. If that fails, it records the error and returns nil, so that one
-- unusable key does not stop the updates of the others.
local function try_key(operation, key, ...)
  local has_succeeded, result = pcall(operation, key, ...)
  if has_succeeded then return result end
  key_errors[#key_errors + 1] = {key, tostring(result)}
end

local function remove_member(sorted_set_key, member)
  redis_call('ZREM', sorted_set_key, member)
end

local function get_retention_class(row_id)
  return row_id:sub(RETENTION_CLASS_INDEX, RETENTION_CLASS_INDEX)
end

-- Adds (`sign` 1) or subtracts (`sign` -1) the counts of `encoded_field` in `count_deltas`.
local function accumulate_counts(encoded_field, sign)
  local _, _, timestamp, _, counts_size = unpack_struct(FIELD_HEADER_FORMAT, encoded_field)
  if counts_size == 0 then return end
  local bucket_start = timestamp - timestamp % FINEST_BUCKET_SECONDS
  local bucket_deltas = count_deltas[bucket_start] or {}
  count_deltas[bucket_start] = bucket_deltas
  local counts = cmsgpack.unpack(encoded_field:sub(FIELD_HEADER_SIZE + 1, FIELD_HEADER_SIZE + counts_size))
  for table_name, amounts in pairs(counts) do
    -- Subtracting from a table that was dropped would recreate it with negative totals.
    is_table_active[table_name] = is_table_active[table_name]
      or sign > 0
      or redis_call('EXISTS', key_prefix .. 'count:' .. table_name) == 1
    if is_table_active[table_name] then
      local deltas = bucket_deltas[table_name] or {}
      bucket_deltas[table_name] = deltas
      for counter, amount in pairs(amounts) do deltas[counter] = (deltas[counter] or 0) + sign * amount end
    end
  end
end

-- Returns the row's metadata, or nil if the row is unknown.
local function read_row_metadata(row_id)
  local encoded = redis_call('HGET', key_prefix .. 'rows', row_id)
  if not encoded then return nil end
  local revision, oldest_timestamp, size_bytes, repeated_count = unpack_struct(ROW_METADATA_FORMAT, encoded)
  return {
    revision = revision,
    oldest_timestamp = oldest_timestamp,
    size_bytes = size_bytes,
    repeated_count = repeated_count,
    list_name = encoded:sub(ROW_METADATA_SIZE + 1),
  }
end

local function add_size_delta(retention_class, delta_bytes)
  size_deltas[retention_class] = (size_deltas[retention_class] or 0) + delta_bytes
end

-- Deletes a row and its index entries, but not its counts. `metadata` may be nil.
local function delete_row(row_id, metadata)
  local retention_class = get_retention_class(row_id)
  redis_call('UNLINK', key_prefix .. 'row:' .. row_id)
  redis_call('HDEL', key_prefix .. 'rows', row_id)
  redis_call('ZREM', key_prefix .. 'owners', row_id)
  redis_call('ZREM', key_prefix .. 'ages:' .. retention_class, row_id)
  if not metadata then return end
  if metadata.list_name ~= '' then try_key(remove_member, key_prefix .. 'list:' .. metadata.list_name, row_id) end
  add_size_delta(retention_class, -metadata.size_bytes)
end

-- Adds `update.deltas` to the counters in the hash `key`, which then expires at `update.expires_at`.
local function update_counters(key, update)
  for counter, delta in pairs(update.deltas) do
    if delta ~= 0 then
      local total = redis_call('HINCRBY', key, counter, format_integer(delta))
      if total == 0 then redis_call('HDEL', key, counter) end
    end
  end
  redis_call('EXPIRE', key, format_integer(math.ceil(update.expires_at - now)))
end

-- Applies `count_deltas` to each table's totals and to its buckets in every time series.
local function flush_counts()
  -- {expires_at, deltas}, by the part of the hash's key that follows 'count:'.
  local updates = {}
  local function add_update(hash_name, expires_at, amounts)
    updates[hash_name] = updates[hash_name] or {expires_at = expires_at, deltas = {}}
    local deltas = updates[hash_name].deltas
    for counter, amount in pairs(amounts) do deltas[counter] = (deltas[counter] or 0) + amount end
  end

  local latest_timestamps = {}
  for bucket_start, bucket_deltas in pairs(count_deltas) do
    for table_name, amounts in pairs(bucket_deltas) do
      latest_timestamps[table_name] = math.max(latest_timestamps[table_name] or 0, bucket_start)
      add_update(table_name, now + INDEX_TTL_SECONDS, amounts)
      for _, series in ipairs(TIME_SERIES) do
        local bucket_number = math.floor(bucket_start / series.bucket_seconds)
        local expires_at = (bucket_number + series.bucket_count + 1) * series.bucket_seconds
        if expires_at > now then
          local bucket_name = table_name .. ':' .. series.bucket_seconds .. ':' .. format_integer(bucket_number)
          add_update(bucket_name, expires_at, amounts)
        end
      end
    end
  end

  for hash_name, update in pairs(updates) do try_key(update_counters, key_prefix .. 'count:' .. hash_name, update) end

  for table_name, timestamp in pairs(latest_timestamps) do
    if redis_call('EXISTS', key_prefix .. 'count:' .. table_name) == 1 then
      redis_call('ZADD', key_prefix .. 'tables', 'GT', timestamp, table_name)
    else
      redis_call('ZREM', key_prefix .. 'tables', table_name)
    end
  end
end

-- Writes the pending counts and sizes, and renews the TTL of the indexes. Each script calls this last.
local function flush_changes()
  flush_counts()
  for retention_class, delta_bytes in pairs(size_deltas) do
    redis_call('HINCRBY', key_prefix .. 'pools', 'size:' .. retention_class, format_integer(delta_bytes))
  end
  redis_call('ZREMRANGEBYSCORE', key_prefix .. 'tables', '-inf', now - INDEX_TTL_SECONDS)
  for index_name in pairs(index_types) do redis_call('EXPIRE', key_prefix .. index_name, INDEX_TTL_SECONDS) end
end

