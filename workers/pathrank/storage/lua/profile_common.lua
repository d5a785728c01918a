-- Fragment: the functions that read a profile. It follows profile_header.lua and these constants, which
-- profile_scripts.py generates from the settings:
--
--   STATE_FORMAT       the version of the stored layout
--   FINGERPRINT        a checksum of KIND_WEIGHTS, CUSTOM_WEIGHTS and HALF_LIFE_SECONDS
--   HALF_LIFE_SECONDS  the half-life of every weight
--   HORIZON_SECONDS    the age at which a register is deleted
--   KIND_WEIGHTS       the weight of each register kind, by the first byte of the field; nil for other fields
--   CUSTOM_WEIGHTS     the weight of each custom event type, by the prefix of its registers, 'c<type>:'
--   DISPLACED_PREFIX   '='
--   SESSION_KINDS      the register kinds in which format 1 holds rollout arms, whose weight is 0
--   MAX_PROFILE_SIZE   the `profile_size` above which a write reports the agent
--
-- Stored layout. An agent's profile is one hash, <shard>:<agent_id>, with these fields:
--
--   #           the header (see profile_header.lua)
--   v           the rating stamp, a double that increases with each write of ratings (see profile_entries.lua)
--   u           in a profile with stored sums and few explicit mutes: a msgpack array of the fields of those mutes,
--               which saves a read from looking up each feature and item of its request
--   <kind><id>  a register, which holds the latest entry for its id (last write wins). Its value is a sequence of
--               msgpack values: timestamp, strength, names, scales (false if all are 1), generation, and true if a
--               merge wrote the entry. Trailing values that are false or 0 are omitted. The kinds are
--               o (open), s (save), h (share), d (dislike), c<type>: (a custom type) and r (rating), and m (muted
--               feature) and i (muted item), which have no weight and do not expire. A profile migrated from format 1
--               may also have x and n (rollout arms), which expire and are erased like any other register.
--   =<kind><id> a displaced register, which has no weight: the agent's own entry, while a merge has moved it to another
--               agent or has brought a later one (see profile_merger.py)
--   F<feature>  the decayed sums of a feature: the positive sum and, unless it is 0, the negative sum, as doubles,
--               followed by the generation as a uint32 unless it is 0
--   M<key>      the same for an 8-byte path memory key
--
-- A register adds `kind weight * strength * scale` to the sums of each of its names. Most profiles are small, and
-- summing their registers on each read is cheaper than storing sums. Above MAX_SIZE_WITHOUT_SUMS the sums are stored,
-- so that the cost of a read does not depend on the length of the history. Stored sums are scaled to `anchor_time`, so
-- that a write never has to decay the sums that it does not change.
--
-- In every script, KEYS[1] is the shard's progress hash, whose name is the prefix of the shard's other keys.
-- The functions work on one profile at a time: a script sets `profile_key` and then opens the profile.

-- Locals are faster than globals, and these are used once or more for each register.
local redis_call = redis.call
local pack_struct, unpack_struct = struct.pack, struct.unpack
local pack_msgpack, unpack_msgpack = cmsgpack.pack, cmsgpack.unpack
local byte, unpack, min, max = string.byte, unpack, math.min, math.max

local RATING_KIND, FEATURE_SUM_KIND, MEMORY_SUM_KIND = byte('rFM', 1, 3)
local FEATURE_MUTE_KIND, ITEM_MUTE_KIND, CUSTOM_KIND, DISPLACED_KIND = byte('mic' .. DISPLACED_PREFIX, 1, 4)
local RATING_STAMP_FIELD = 'v'
local MUTE_INDEX_FIELD = 'u'
-- A timestamp that is earlier than any real one.
local NEVER = -1e15
-- Sums below this are rounding error, or have decayed to nothing, and are treated as 0.
local EPSILON = 1e-11
-- Compared with `profile_size`.
local MAX_SIZE_WITHOUT_SUMS = 160
-- The `work` of one page, and the largest `profile_size` that is processed without paging.
local MAX_PAGE_WORK = 2000
-- Lua's stack holds about 8,000 values, which limits the arguments of one command.
local MAX_ARGUMENTS_PER_CALL = 4000

local progress_key = KEYS[1]
-- The number of fields and names that this call has processed. Each takes a few microseconds.
local work = 0
-- Long names take longer, so this many bytes of a stored value count as one more unit of `work`.
local BYTES_PER_WORK_UNIT = 128

-- The open profile: its key and the fields of its header.
local profile_key
local sums_fingerprint, profile_size, anchor_time, oldest_timestamp
local latest_interaction_at, latest_rating_at, forgotten_at, history_weight, sweep_cursor, generation, is_rebuilding
local mute_count, moved_until

-- The accumulator, whose names are kept in insertion order. During a write it holds changes to the stored sums, by
-- hash field. During a read it holds the result, by feature or path memory key.
local sum_names, sum_count = {}, 0
local positive_sums, negative_sums = {}, {}

-- Returns the values of the first `field_count` of `fields`, with false for each one that is missing.
local function fetch_fields(fields, field_count)
  if field_count <= MAX_ARGUMENTS_PER_CALL then
    return redis_call('HMGET', profile_key, unpack(fields, 1, field_count))
  end
  local values = {}
  for first = 1, field_count, MAX_ARGUMENTS_PER_CALL do
    local last = min(first + MAX_ARGUMENTS_PER_CALL - 1, field_count)
    local chunk = redis_call('HMGET', profile_key, unpack(fields, first, last))
    for i = 1, #chunk do values[first + i - 1] = chunk[i] end
  end
  return values
end

-- Returns the positive and the negative sum in the value of an F or M field, and their generation.
local function decode_sums(value)
  local size = #value
  local sums_generation = size % 8 == 0 and 0 or unpack_struct('<I', value, size - 3)
  if size < 16 then return unpack_struct('<d', value), 0, sums_generation end
  local positive, negative = unpack_struct('<dd', value)
  return positive, negative, sums_generation
end

-- Returns the timestamp in the value of a register, without decoding its names.
local function decode_timestamp(value)
  local _, timestamp = cmsgpack.unpack_one(value)
  return timestamp
end

-- Returns whether `field` is the register of an explicit mute, displaced or not.
local function is_mute_register(field)
  local kind, second_byte = byte(field, 1, 2)
  if kind == DISPLACED_KIND then kind = second_byte end
  return kind == FEATURE_MUTE_KIND or kind == ITEM_MUTE_KIND
end

-- Returns whether an entry at `timestamp` in the register `field` is neither forgotten nor expired.
local function is_live(field, timestamp, now)
  return timestamp > forgotten_at and (timestamp >= now - HORIZON_SECONDS or is_mute_register(field))
end

-- A custom type that the settings do not have has the weight 0.
local function get_custom_weight(register)
  return CUSTOM_WEIGHTS[register:match('^[^:]*:')] or 0
end

-- Returns the factor that scales a weight at `timestamp` to `anchor_time`.
local function compute_anchor_scale(timestamp)
  return 2 ^ ((timestamp - anchor_time) / HALF_LIFE_SECONDS)
end

local function accumulate_sums(name, positive, negative)
  local previous_positive = positive_sums[name]
  if previous_positive then
    positive_sums[name] = previous_positive + positive
    negative_sums[name] = negative_sums[name] + negative
  else
    sum_count = sum_count + 1
    sum_names[sum_count] = name
    positive_sums[name] = positive
    negative_sums[name] = negative
  end
end

-- Adds (`sign` 1) or subtracts (`sign` -1) a register's contribution to the accumulator and to `history_weight`.
-- If `is_write` is true, the accumulator is keyed by hash field, and otherwise by name.
local function accumulate_register(is_write, sign, register, timestamp, strength, names, scales)
  local kind = byte(register)
  local weight = (kind == CUSTOM_KIND and get_custom_weight(register) or KIND_WEIGHTS[kind]) * strength
  if weight == 0 then return end
  local signed_scale = sign * compute_anchor_scale(timestamp)
  local positive, negative = 0, 0
  if weight > 0 then
    positive = weight * signed_scale
  else
    negative = -weight * signed_scale
  end
  local field_prefix = 'M'
  if kind ~= RATING_KIND then
    field_prefix = 'F'
    history_weight = history_weight + positive + negative
  end
  work = work + #names
  for i = 1, #names do
    local scale = scales and scales[i] or 1
    accumulate_sums(is_write and field_prefix .. names[i] or names[i], positive * scale, negative * scale)
  end
end

-- Sets the header to that of an empty profile. `forgotten_at`, `generation` and `moved_until` keep their values.
local function reset_header(new_anchor_time)
  sums_fingerprint = 0
  profile_size = 0
  anchor_time = new_anchor_time
  oldest_timestamp = -NEVER
  latest_interaction_at = NEVER
  latest_rating_at = NEVER
  history_weight = 0
  sweep_cursor = ''
  is_rebuilding = false
  mute_count = 0
end

-- Loads `header`, which is false for an agent with no profile.
local function load_header(header, now)
  generation, moved_until = 0, nil
  if not header then
    forgotten_at = NEVER
    reset_header(now)
    return
  end
  sums_fingerprint, profile_size, anchor_time, oldest_timestamp,
    latest_interaction_at, latest_rating_at, forgotten_at, history_weight = unpack_struct(PROFILE_HEADER_FORMAT, header)
  sweep_cursor, is_rebuilding, mute_count = '', false, 0
  if #header > PROFILE_HEADER_SIZE then
    local text = header:sub(PROFILE_HEADER_SIZE + 1)
    sweep_cursor, is_rebuilding = text:match('^%d*'), text:find(' rebuilding', 1, true) ~= nil
    generation = tonumber(text:match(' g(%d+)') or 0)
    mute_count = tonumber(text:match(' n(%d+)') or 0)
    moved_until = tonumber(text:match(' t(%S+)') or '')
  end
  if sums_fingerprint == 0 then anchor_time = now end
end

local function has_current_sums()
  return sums_fingerprint == FINGERPRINT and not is_rebuilding
end

-- Returns whether one call may process all of the profile.
local function fits_in_page()
  return sums_fingerprint == 0 or (profile_size <= MAX_PAGE_WORK and not is_rebuilding)
end

-- Calls `visit_field(field, value)` for the fields from the HSCAN `cursor` on, until it has seen `max_field_count` of
-- them or done MAX_PAGE_WORK. Returns the next cursor, which is '0' at the end. A scan may repeat a field.
local function scan_page(cursor, max_field_count, visit_field)
  local max_work = work + MAX_PAGE_WORK
  local field_count = 0
  repeat
    -- The count is low because one register may have hundreds of names.
    local reply = redis_call('HSCAN', profile_key, cursor, 'COUNT', 4)
    local page = reply[2]
    cursor = reply[1]
    for i = 1, #page, 2 do
      local field, value = page[i], page[i + 1]
      work = work + 1 + (#field + #value) / BYTES_PER_WORK_UNIT
      visit_field(field, value)
    end
    field_count = field_count + #page / 2
    work = work + 1
  until cursor == '0' or field_count >= max_field_count or work >= max_work
  return cursor
end

-- For a profile that fits in a page: accumulates its ratings if `use_ratings` is true, and otherwise its interactions.
-- Returns the HGETALL reply.
local function accumulate_all_registers(use_ratings, read_at)
  history_weight = 0
  local hash = redis_call('HGETALL', profile_key)
  for i = 1, #hash, 2 do
    local kind = byte(hash[i])
    if KIND_WEIGHTS[kind] and (kind == RATING_KIND) == use_ratings then
      local timestamp, strength, names, scales = unpack_msgpack(hash[i + 1])
      if timestamp >= read_at - HORIZON_SECONDS then
        accumulate_register(false, 1, hash[i], timestamp, strength, names, scales)
      end
    end
  end
  return hash
end

-- Returns the value of the field `prefix .. name` for each of `names`, with false for each one that is missing.
local function fetch_prefixed_fields(prefix, names)
  if #names == 0 then return {} end
  local fields = {}
  for i = 1, #names do fields[i] = prefix .. names[i] end
  return fetch_fields(fields, #names)
end

-- For a profile with stored sums: loads those of `names` into the accumulator.
local function load_stored_sums(prefix, names)
  local values = fetch_prefixed_fields(prefix, names)
  for i = 1, #values do
    if values[i] then accumulate_sums(names[i], decode_sums(values[i])) end
  end
end

-- Returns the key <shard>/<name>:<agent_id> for the open profile.
local function get_agent_key(name)
  return progress_key .. '/' .. name .. profile_key:sub(#progress_key + 1)
end

local function decode_rating_stamp(value)
  return value and unpack_struct('<d', value) or 0
end

-- Returns the Redis server's clock in epoch seconds. Leases use it, so that they do not depend on the workers' clocks.
local function get_server_time()
  local seconds, microseconds = unpack(redis_call('TIME'))
  return seconds + microseconds / 1e6
end

