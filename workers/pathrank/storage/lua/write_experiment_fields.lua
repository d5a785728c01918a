-- Stores versioned fields in one shard, each only over an older version of itself, and then evicts the rows that
-- exceed the age or size limit of their retention class. Follows experiment_common.lua, which documents the layout.
--
-- KEYS[1]   the shard's key prefix
-- KEYS[2]   the shard's `rows` hash
-- KEYS[3..] for each field, the profile hash of its agent, which holds the time of the agent's latest `forget`
-- ARGV[1]   the current time
-- ARGV[2..] for each field, four values: the row id, the field name, the list name or '', and the encoded field
-- Reply     `key_errors`, the number of fields that were too old to store, and [row id, revision, HGETALL reply] for
--           each addressed row that has a repeated field. Unchanged rows are included, so that a redelivered message
--           completes the work that a crash interrupted.

-- The measured memory that Redis uses for a row and for a field, in addition to their contents.
local ROW_OVERHEAD_BYTES = 640
local FIELD_OVERHEAD_BYTES = 120
local ARGUMENTS_PER_FIELD = 4
-- Eviction normally deletes a row. Its TTL is this much longer, and removes it if no worker runs.
local ROW_TTL_MARGIN_SECONDS = 3600

local server_seconds, server_microseconds = unpack(redis_call('TIME'))
local server_time_microseconds = server_seconds * 1e6 + server_microseconds

-- By retention class, the timestamp at or before which rows are evicted and fields are rejected.
local watermarks = {}
for retention_class, limits in pairs(RETENTION_CLASSES) do
  local stored_watermark = tonumber(redis_call('HGET', key_prefix .. 'pools', 'floor:' .. retention_class)) or 0
  watermarks[retention_class] = math.max(now - limits.max_age_seconds, stored_watermark)
end

-- The metadata of the rows that this call addresses, by id. Each also has `added_bytes` and, once one of its fields has
-- been written, `latest_timestamp`.
local open_rows = {}
local forgotten_at_cache = {}

local function read_forgotten_at(profile_key)
  local header = redis_call('HGET', profile_key, PROFILE_HEADER_FIELD)
  return header and select(FORGOTTEN_AT_INDEX, unpack_struct(PROFILE_HEADER_FORMAT, header)) or -math.huge
end

-- An unreadable profile cannot hold a `forget` marker, so its agent counts as forgotten.
local function get_forgotten_at(profile_key)
  if not forgotten_at_cache[profile_key] then
    forgotten_at_cache[profile_key] = try_key(read_forgotten_at, profile_key) or math.huge
  end
  return forgotten_at_cache[profile_key]
end

local function delete_oldest_repeated_field(row_key, row)
  local hash = redis_call('HGETALL', row_key)
  local oldest_index
  local oldest_timestamp = math.huge
  for i = 1, #hash, 2 do
    local _, _, timestamp = unpack_struct(FIELD_HEADER_FORMAT, hash[i + 1])
    if hash[i]:sub(1, 1) == REPEATED_FIELD_PREFIX and timestamp < oldest_timestamp then
      oldest_index = i
      oldest_timestamp = timestamp
    end
  end
  local field_name, encoded_field = hash[oldest_index], hash[oldest_index + 1]
  redis_call('HDEL', row_key, field_name)
  row.repeated_count = row.repeated_count - 1
  row.added_bytes = row.added_bytes - #encoded_field - FIELD_OVERHEAD_BYTES
end

-- Writes one field and replaces its counts, unless the stored version is at least as high.
local function write_field(row_key, row_id, field_name, list_name, encoded_field)
  local version, tiebreak, timestamp, oldest_timestamp = unpack_struct(FIELD_HEADER_FORMAT, encoded_field)
  -- This fails for a key of another type, which must not become an open row.
  local old_field = redis_call('HGET', row_key, field_name)
  local row = open_rows[row_id]
  if not row then
    row = read_row_metadata(row_id)
      or {revision = 0, oldest_timestamp = oldest_timestamp, size_bytes = 0, repeated_count = 0, list_name = list_name}
    row.added_bytes = row.size_bytes == 0 and ROW_OVERHEAD_BYTES or 0
    -- The metadata outlives a row that has expired.
    if row.repeated_count > 0 and redis_call('EXISTS', row_key) == 0 then row.repeated_count = 0 end
    open_rows[row_id] = row
  end

  if old_field then
    local old_version, old_tiebreak = unpack_struct(FIELD_HEADER_FORMAT, old_field)
    if version < old_version or (version == old_version and tiebreak <= old_tiebreak) then return end
    accumulate_counts(old_field, -1)
  end
  redis_call('HSET', row_key, field_name, encoded_field)
  accumulate_counts(encoded_field, 1)

  row.added_bytes = row.added_bytes + #encoded_field + (old_field and -#old_field or FIELD_OVERHEAD_BYTES)
  row.latest_timestamp = math.max(row.latest_timestamp or timestamp, timestamp)
  row.oldest_timestamp = math.min(row.oldest_timestamp, oldest_timestamp)
  if not old_field and field_name:sub(1, 1) == REPEATED_FIELD_PREFIX then
    row.repeated_count = row.repeated_count + 1
    if row.repeated_count > MAX_REPEATED_FIELDS then delete_oldest_repeated_field(row_key, row) end
  end
end

local function add_to_list(list_key, row_id, row)
  redis_call('ZADD', list_key, 'GT', row.latest_timestamp, row_id)
  redis_call('ZREMRANGEBYRANK', list_key, 0, -MAX_LIST_LENGTH - 1)
  redis_call('EXPIRE', list_key, INDEX_TTL_SECONDS)
end

-- Stores the metadata of a changed row, and updates its indexes and its TTL.
local function save_row(row_id, row_key, row)
  local retention_class = get_retention_class(row_id)
  -- The revision follows the server's clock, so that it still increases after the row, or all of Redis, was lost.
  row.revision = math.max(row.revision + 1, server_time_microseconds)
  local size_bytes = row.size_bytes + row.added_bytes
  local metadata = pack_struct(ROW_METADATA_FORMAT, row.revision, row.oldest_timestamp, size_bytes, row.repeated_count)
  redis_call('HSET', key_prefix .. 'rows', row_id, metadata .. row.list_name)
  redis_call('ZADD', key_prefix .. 'ages:' .. retention_class, 'GT', row.latest_timestamp, row_id)
  if row.size_bytes == 0 then redis_call('ZADD', key_prefix .. 'owners', 0, row_id) end
  redis_call('EXPIRE', row_key, RETENTION_CLASSES[retention_class].max_age_seconds + ROW_TTL_MARGIN_SECONDS)
  add_size_delta(retention_class, row.added_bytes)
  if row.list_name ~= '' then try_key(add_to_list, key_prefix .. 'list:' .. row.list_name, row_id, row) end
end

-- Deletes the oldest rows of a retention class until the rest are within its limits, and advances its watermark. The
-- counts of evicted rows remain. The number of evictions is bounded, but it exceeds the number of rows written.
local function evict_rows(retention_class, max_bytes)
  local stored_bytes = tonumber(redis_call('HGET', key_prefix .. 'pools', 'size:' .. retention_class)) or 0
  local watermark = watermarks[retention_class]
  local max_evictions = 1000 + 4 * #KEYS
  local last_evicted_timestamp
  for _ = 1, max_evictions do
    local row_id, timestamp = unpack(redis_call('ZRANGE', key_prefix .. 'ages:' .. retention_class, 0, 0, 'WITHSCORES'))
    if not row_id then break end
    local total_bytes = stored_bytes + (size_deltas[retention_class] or 0)
    if tonumber(timestamp) > watermark and total_bytes <= max_bytes then break end
    delete_row(row_id, read_row_metadata(row_id))
    last_evicted_timestamp = timestamp
  end
  if last_evicted_timestamp and tonumber(last_evicted_timestamp) > watermark then
    redis_call('HSET', key_prefix .. 'pools', 'floor:' .. retention_class, last_evicted_timestamp)
  end
end

local late_field_count = 0
for key_index = 3, #KEYS do
  local first = 2 + ARGUMENTS_PER_FIELD * (key_index - 3)
  local row_id, field_name, list_name, encoded_field = unpack(ARGV, first, first + ARGUMENTS_PER_FIELD - 1)
  local _, _, timestamp, oldest_timestamp = unpack_struct(FIELD_HEADER_FORMAT, encoded_field)
  -- A field at or before the watermark may already have been counted in a row that has been evicted.
  if timestamp <= watermarks[get_retention_class(row_id)] then
    late_field_count = late_field_count + 1
  elseif oldest_timestamp > get_forgotten_at(KEYS[key_index]) then
    try_key(write_field, key_prefix .. 'row:' .. row_id, row_id, field_name, list_name, encoded_field)
  end
end

local reply = {key_errors, late_field_count}
for row_id, row in pairs(open_rows) do
  local row_key = key_prefix .. 'row:' .. row_id
  if row.latest_timestamp then save_row(row_id, row_key, row) end
  if row.repeated_count > 0 then
    reply[#reply + 1] = {row_id, format_integer(row.revision), redis_call('HGETALL', row_key)}
  end
end

for retention_class, limits in pairs(RETENTION_CLASSES) do evict_rows(retention_class, limits.max_bytes) end
flush_changes()
return reply
