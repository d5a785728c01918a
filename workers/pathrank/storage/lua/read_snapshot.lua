-- Reads the part of an agent's profile that one request needs. It writes nothing.
-- Follows profile_common.lua. write_profiles.lua documents the shard's progress hash.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the agent's profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the time to decay the weights to; the latest interaction's timestamp is used if that is later
-- ARGV[3]  the request's features, as a msgpack array
-- ARGV[4]  the request's item ids, as a msgpack array
-- ARGV[5]  the offset that must be applied, by partition name, as a msgpack map
-- ARGV[6]  optional: the register kinds that count as seen, as a msgpack array
-- Reply    a msgpack array with the fields of `_SnapshotReply` in profile_store.py. It can also hold a bounded
--          number of features and items that were not requested.

profile_key = KEYS[2]
local now = tonumber(ARGV[1])
local seen_kinds = ARGV[6] and unpack_msgpack(ARGV[6])

local header, rating_stamp = unpack(redis_call('HMGET', profile_key, PROFILE_HEADER_FIELD, RATING_STAMP_FIELD))
load_header(header, now)
local read_at = max(tonumber(ARGV[2]), latest_interaction_at)

-- Returns the timestamp of the interaction in a register, or NEVER if it is missing, reversed, forgotten or expired.
-- With `is_reversal`, it returns that of the reversal instead.
local function get_active_timestamp(register_value, is_reversal)
  if not register_value then return NEVER end
  local _, timestamp, strength = cmsgpack.unpack_limit(register_value, 2)
  local is_current = timestamp > forgotten_at and timestamp >= read_at - HORIZON_SECONDS
  return is_current and strength == (is_reversal and 0 or 1) and timestamp or NEVER
end

local disliked_item_ids = {}
local function collect_dislike(item_id, register_value)
  local disliked_at = get_active_timestamp(register_value)
  if disliked_at == NEVER then return end
  local values = redis_call('HMGET', profile_key, 's' .. item_id, 'h' .. item_id, 'i' .. item_id)
  local liked_at = max(get_active_timestamp(values[1]), get_active_timestamp(values[2]))
  if disliked_at >= max(liked_at, get_active_timestamp(values[3], true)) then
    disliked_item_ids[#disliked_item_ids + 1] = item_id
  end
end

local muted_features, unmuted_features, muted_item_ids, seen_item_ids = {}, {}, {}, {}
local function collect_mute(name, register_value, muted_names, unmuted_names)
  local _, timestamp, strength = cmsgpack.unpack_limit(register_value, 2)
  local names = timestamp > forgotten_at and (strength > 0 and muted_names or unmuted_names)
  if names then names[#names + 1] = name end
end

local function collect_seen(item_id, register_value)
  if get_active_timestamp(register_value) > NEVER then seen_item_ids[#seen_item_ids + 1] = item_id end
end

-- Calls `collect(name, value, ...)` for each of `names` that has a register of the kind `kind`.
local function collect_requested(kind, names, collect, ...)
  local values = fetch_prefixed_fields(kind, names)
  for i = 1, #values do
    if values[i] then collect(names[i], values[i], ...) end
  end
end

-- The same for every register of the kind `kind` in an HGETALL reply.
local function collect_all(kind, hash, collect, ...)
  local first_byte, length = byte(kind), #kind
  for i = 1, #hash, 2 do
    local field = hash[i]
    if byte(field) == first_byte and field:sub(1, length) == kind then
      collect(field:sub(length + 1), hash[i + 1], ...)
    end
  end
end

-- A paged rebuild may have yet to count the mutes.
local may_have_mutes = mute_count > 0 or is_rebuilding
local has_weights = has_current_sums() or fits_in_page()
local decayed_history_weight = 0
local has_interactions = latest_interaction_at >= read_at - HORIZON_SECONDS
if has_interactions or may_have_mutes then
  local collect_registers, feature_source, item_source
  if fits_in_page() and not has_current_sums() then
    anchor_time = read_at
    local hash = accumulate_all_registers(false, read_at)
    collect_registers, feature_source, item_source = collect_all, hash, hash
  else
    collect_registers, feature_source, item_source = collect_requested, unpack_msgpack(ARGV[3]), unpack_msgpack(ARGV[4])
    if has_weights and has_interactions then load_stored_sums('F', feature_source) end
  end
  collect_registers('d', item_source, collect_dislike)
  for i = 1, seen_kinds and #seen_kinds or 0 do collect_registers(seen_kinds[i], item_source, collect_seen) end
  if may_have_mutes then
    local packed_index = has_current_sums() and redis_call('HGET', profile_key, MUTE_INDEX_FIELD)
    if packed_index then
      local fields, hash = unpack_msgpack(packed_index), {}
      for i, value in ipairs(fetch_fields(fields, #fields)) do hash[2 * i - 1], hash[2 * i] = fields[i], value end
      collect_registers, feature_source, item_source = collect_all, hash, hash
    end
    collect_registers('m', feature_source, collect_mute, muted_features, unmuted_features)
    collect_registers('i', item_source, collect_mute, muted_item_ids)
  end
  if has_weights and has_interactions then
    decayed_history_weight = max(history_weight / compute_anchor_scale(read_at), 0)
  end
end

local features, weights, positive_weights = {}, {}, {}
local feature_count = 0
local decay = 1 / compute_anchor_scale(read_at)
for i = 1, sum_count do
  local feature = sum_names[i]
  local positive, negative = positive_sums[feature] * decay, negative_sums[feature] * decay
  if positive > EPSILON or negative > EPSILON then
    feature_count = feature_count + 1
    features[feature_count] = feature
    weights[feature_count] = positive - negative
    if positive < negative and positive > EPSILON then positive_weights[#positive_weights + 1] = {feature, positive} end
  end
end

local has_min_offsets = true
for partition_name, min_offset in pairs(unpack_msgpack(ARGV[5])) do
  local applied_offset = tonumber(redis_call('HGET', progress_key, 'o' .. partition_name)) or 0
  if applied_offset < min_offset then
    has_min_offsets = false
    break
  end
end

local stored_format, lease = unpack(redis_call('HMGET', progress_key, 'format', 'whole_at'))
local lease_renewed_at = stored_format == STATE_FORMAT and tonumber(lease) or 0
return pack_msgpack({
  features, weights, positive_weights, disliked_item_ids, decayed_history_weight, has_weights,
  {decode_rating_stamp(rating_stamp), latest_rating_at, forgotten_at}, latest_rating_at > NEVER,
  has_min_offsets, lease_renewed_at, get_server_time(),
  (may_have_mutes or seen_kinds) and {muted_features, muted_item_ids, unmuted_features, seen_item_ids} or nil,
})
