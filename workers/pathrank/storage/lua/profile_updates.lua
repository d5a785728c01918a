-- Fragment: the functions that change a profile. It follows profile_common.lua.
--
-- The sums are rebuilt after a `forget` event, and after a change of the settings. A profile that fits in a page is
-- rebuilt at once. Any other gets a paged rebuild: it starts a new generation, in which the registers and sums of
-- earlier generations do not count, and a sweep then adds each register to the new sums and deletes each old sum.
-- Writes go on meanwhile, because the generation in a register tells whether the sums include it.
--
-- The sorted set <shard>/maintenance holds the key of every profile that has stored sums or does not expire. The score
-- is the time at which maintain_profile.lua must next run on it, or 0 if it has an unfinished sweep.
--
-- The sorted set <shard>/tombstones holds the keys of the records to delete from the state topic (see outboxes.py).

-- Sweeps and key expiry may be this late, so that most writes need neither HSCAN nor EXPIRE.
local GRACE_SECONDS = max(HORIZON_SECONDS / 280, 1)

-- A profile that does not expire is swept this often, even if it gets no writes.
local SWEEP_INTERVAL_SECONDS = HORIZON_SECONDS / 10

local MAX_MUTE_INDEX_LENGTH = 64

-- The pending HSET arguments: fields and values, alternating.
local pending_writes, pending_write_count = {}, 0
-- The pending changes of the mute index: for each field, whether it exists. Nil if there are none.
local mute_changes

local function queue_write(field, value)
  pending_writes[pending_write_count + 1] = field
  pending_writes[pending_write_count + 2] = value
  pending_write_count = pending_write_count + 2
end

local function encode_register(timestamp, strength, names, scales, is_merged)
  if is_merged then return pack_msgpack(timestamp, strength, names, scales or false, generation, true) end
  if generation > 0 then return pack_msgpack(timestamp, strength, names, scales or false, generation) end
  if scales then return pack_msgpack(timestamp, strength, names, scales) end
  return pack_msgpack(timestamp, strength, names)
end

local function is_merged_value(value)
  -- Only such a value ends with the msgpack for true, unless that byte is part of a name or a number.
  return byte(value, -1) == 0xc3 and select(6, unpack_msgpack(value)) == true
end

-- `compute_record_key` in state_records.py computes the same key.
local function schedule_tombstone(register, timestamp, strength, due_at)
  local agent_id = profile_key:sub(#progress_key + 2)
  local record_key = redis.sha1hex(pack_struct('<ddI', timestamp, strength, #agent_id) .. agent_id .. register)
  redis_call('ZADD', progress_key .. '/tombstones', due_at, record_key)
end

-- Schedules the deletion of an obsolete entry from the state topic, if the entry is an explicit mute.
local function retire_register(field, timestamp, strength)
  if not is_mute_register(field) then return end
  local register = byte(field) == DISPLACED_KIND and field:sub(2) or field
  schedule_tombstone(register, timestamp, strength, ARGV[1])
end

-- Fails while the shard's Cluster slot migrates, so that `retire_register` cannot fail halfway through a change.
local function check_shard_keys_writable()
  redis_call('EXISTS', progress_key .. '/tombstones')
end

-- Updates the header, and the sums if they are stored, for a register that is added (`sign` 1) or removed (`sign` -1).
local function track_register(sign, register, timestamp, strength, names, scales)
  profile_size = profile_size + sign * (1 + #names)
  if sums_fingerprint ~= 0 then accumulate_register(true, sign, register, timestamp, strength, names, scales) end
  local kind = byte(register)
  if KIND_WEIGHTS[kind] == 0 and is_mute_register(register) then
    mute_count = mute_count + sign
    if sums_fingerprint ~= 0 then
      mute_changes = mute_changes or {}
      mute_changes[register] = sign > 0
    end
    return
  end
  if timestamp < oldest_timestamp then oldest_timestamp = timestamp end
  if kind == RATING_KIND then
    if timestamp > latest_rating_at then latest_rating_at = timestamp end
  elseif timestamp > latest_interaction_at and not SESSION_KINDS[kind] and kind ~= DISPLACED_KIND then
    latest_interaction_at = timestamp
  end
end

-- Takes a stored register out of the header and the sums, unless a paged rebuild has yet to add it.
local function untrack_register(register, timestamp, strength, names, scales, register_generation)
  if (register_generation or 0) == generation then track_register(-1, register, timestamp, strength, names, scales) end
end

local function get_latest_timestamp()
  return max(latest_interaction_at, latest_rating_at, forgotten_at)
end

-- An index that is too long is deleted, and stays so until the next rebuild.
local function update_mute_index()
  local packed_index = redis_call('HGET', profile_key, MUTE_INDEX_FIELD)
  local fields = {}
  for _, field in ipairs(packed_index and unpack_msgpack(packed_index) or {}) do
    if mute_changes[field] == nil then fields[#fields + 1] = field end
  end
  for field, exists in pairs(mute_changes) do
    if exists then fields[#fields + 1] = field end
  end
  mute_changes = nil
  if #fields == mute_count and 0 < mute_count and mute_count <= MAX_MUTE_INDEX_LENGTH then
    queue_write(MUTE_INDEX_FIELD, pack_msgpack(fields))
  else
    redis_call('HDEL', profile_key, MUTE_INDEX_FIELD)
  end
end

-- Writes the accumulated changes to the sums, the pending writes and the header, and empties the buffers.
local function flush_writes()
  if mute_changes then update_mute_index() end
  if sum_count > 0 then
    local stored_values = fetch_fields(sum_names, sum_count)
    local threshold = EPSILON * compute_anchor_scale(max(latest_interaction_at, latest_rating_at))
    local generation_suffix = generation > 0 and pack_struct('<I', generation) or ''
    for i = 1, sum_count do
      local field, stored_value = sum_names[i], stored_values[i]
      local positive, negative = positive_sums[field], negative_sums[field]
      positive_sums[field] = nil
      if stored_value then
        local stored_positive, stored_negative, sums_generation = decode_sums(stored_value)
        if sums_generation == generation then
          positive = positive + stored_positive
          negative = negative + stored_negative
        end
      end
      local value = (negative > threshold and pack_struct('<dd', positive, negative))
        or (positive > threshold and pack_struct('<d', positive))
      if value then
        queue_write(field, generation > 0 and value .. generation_suffix or value)
      elseif stored_value then
        redis_call('HDEL', profile_key, field)
      end
    end
  end
  local header = pack_struct(
    PROFILE_HEADER_FORMAT, sums_fingerprint, profile_size, anchor_time, oldest_timestamp,
    latest_interaction_at, latest_rating_at, forgotten_at, history_weight
  )
  if sweep_cursor ~= '' then header = header .. sweep_cursor end
  if generation > 0 then header = header .. ' g' .. generation .. (is_rebuilding and ' rebuilding' or '') end
  if mute_count > 0 then header = header .. ' n' .. mute_count end
  if moved_until then header = header .. string.format(' t%.17g', moved_until) end
  queue_write(PROFILE_HEADER_FIELD, header)
  for first = 1, pending_write_count, MAX_ARGUMENTS_PER_CALL do
    local last = min(first + MAX_ARGUMENTS_PER_CALL - 1, pending_write_count)
    redis_call('HSET', profile_key, unpack(pending_writes, first, last))
  end
  sum_count = 0
  pending_write_count = 0
end

local function is_permanent()
  return mute_count > 0 or moved_until ~= nil
end

-- Makes the profile expire one horizon after `timestamp`, unless it has explicit mutes or merges. `condition` is NX for
-- a key without a TTL, and GT to extend a TTL.
local function set_expiry(timestamp, now, condition)
  if is_permanent() then
    redis_call('PERSIST', profile_key)
    -- This fails while the shard's Cluster slot migrates, which only leaves the sweeps to later writes.
    redis.pcall('ZADD', progress_key .. '/maintenance', 'NX', now + SWEEP_INTERVAL_SECONDS, profile_key)
    return
  end
  -- A paged rebuild may have yet to count the mutes.
  if is_rebuilding and condition == 'NX' then return end
  local ttl_seconds = max(timestamp + HORIZON_SECONDS + 2 * GRACE_SECONDS - now, 1)
  redis_call('EXPIRE', profile_key, string.format('%d', ttl_seconds), condition)
end

local function schedule_maintenance(due_at)
  redis_call('ZADD', progress_key .. '/maintenance', due_at, profile_key)
end

local function cancel_maintenance()
  redis_call('ZREM', progress_key .. '/maintenance', profile_key)
end

-- Recomputes a profile that fits in a page from the registers that are later than `forgotten_at`.
local function rebuild_small_profile(now)
  local hash = redis_call('HGETALL', profile_key)
  local retained_registers, obsolete_fields = {}, {}
  local retained_size = 0
  for i = 1, #hash, 2 do
    local field, value = hash[i], hash[i + 1]
    local kind = byte(field)
    if KIND_WEIGHTS[kind] and decode_timestamp(value) > forgotten_at then
      local timestamp, strength, names, scales = unpack_msgpack(value)
      retained_registers[#retained_registers + 1] = {field, timestamp, strength, names, scales or false}
      retained_size = retained_size + 1 + #names
    elseif field ~= PROFILE_HEADER_FIELD and field ~= RATING_STAMP_FIELD then
      obsolete_fields[#obsolete_fields + 1] = field
      if mute_count > 0 and is_mute_register(field) then retire_register(field, unpack_msgpack(value)) end
    end
  end
  work = work + #hash / 2

  -- This precedes the changes to the hash, because it fails while the shard's Cluster slot migrates.
  local needs_sums = retained_size > MAX_SIZE_WITHOUT_SUMS
  if needs_sums then
    schedule_maintenance(now)
  elseif sums_fingerprint ~= 0 or is_permanent() then
    cancel_maintenance()
  end
  for first = 1, #obsolete_fields, MAX_ARGUMENTS_PER_CALL do
    local last = min(first + MAX_ARGUMENTS_PER_CALL - 1, #obsolete_fields)
    redis_call('HDEL', profile_key, unpack(obsolete_fields, first, last))
  end
  reset_header(max(now, get_latest_timestamp()))
  if needs_sums then sums_fingerprint = FINGERPRINT end
  for _, register in ipairs(retained_registers) do track_register(1, unpack(register)) end
end

local function start_paged_rebuild(now)
  schedule_maintenance(0)
  redis_call('HDEL', profile_key, MUTE_INDEX_FIELD)
  generation = generation + 1
  is_rebuilding = true
  sweep_cursor = ''
  sums_fingerprint = FINGERPRINT
  profile_size = 0
  mute_count = 0
  history_weight = 0
  anchor_time = max(now, get_latest_timestamp())
  if latest_interaction_at <= forgotten_at then latest_interaction_at = NEVER end
  if latest_rating_at <= forgotten_at then latest_rating_at = NEVER end
end

-- Rebuilds the profile, or starts to if it does not fit in a page.
local function rebuild_profile(now)
  if fits_in_page() then rebuild_small_profile(now) else start_paged_rebuild(now) end
  flush_writes()
  set_expiry(get_latest_timestamp(), now, 'GT')
end

-- Loads `header`. The stored sums are rebuilt if they were computed with other settings, or if `anchor_time` is so far
-- in the past that new contributions could overflow.
local function open_for_writing(header, now)
  load_header(header, now)
  if sums_fingerprint ~= 0 and (sums_fingerprint ~= FINGERPRINT or now - anchor_time > 200 * HALF_LIFE_SECONDS) then
    rebuild_profile(now)
  end
end

-- Sweeps one page of at most about `max_field_count` fields. It deletes the registers that are forgotten or older than
-- the horizon and the sums that have decayed to nothing, and moves the profile to the current generation.
local function sweep_page(now, max_field_count)
  local cutoff = now - HORIZON_SECONDS
  local threshold = EPSILON * compute_anchor_scale(now)
  local was_rebuilding = is_rebuilding
  if is_rebuilding and forgotten_at > NEVER then check_shard_keys_writable() end
  local function sweep_field(field, value)
    local kind = byte(field)
    if kind == FEATURE_SUM_KIND or kind == MEMORY_SUM_KIND then
      local positive, negative, sums_generation = decode_sums(value)
      if sums_generation ~= generation or max(positive, negative) < threshold then
        redis_call('HDEL', profile_key, field)
      end
    elseif KIND_WEIGHTS[kind] then
      local timestamp = decode_timestamp(value)
      local is_obsolete = not is_live(field, timestamp, now)
      -- The value is read again, because the scan may repeat a field that this function has changed.
      value = (is_obsolete or is_rebuilding) and redis_call('HGET', profile_key, field)
      if not value then return end
      local _, strength, names, scales, register_generation, is_merged = unpack_msgpack(value)
      work = work + 1 + #names / 4
      if is_obsolete then
        retire_register(field, timestamp, strength)
        redis_call('HDEL', profile_key, field)
        untrack_register(field, timestamp, strength, names, scales, register_generation)
      elseif register_generation ~= generation then
        redis_call('HSET', profile_key, field, encode_register(timestamp, strength, names, scales, is_merged))
        track_register(1, field, timestamp, strength, names, scales)
      end
    end
  end
  sweep_cursor = scan_page(sweep_cursor == '' and '0' or sweep_cursor, max_field_count, sweep_field)
  if sweep_cursor == '0' then
    oldest_timestamp = max(oldest_timestamp, cutoff)
    sweep_cursor = ''
    is_rebuilding = false
  end
  flush_writes()
  if was_rebuilding and not is_rebuilding then set_expiry(max(now, get_latest_timestamp()), now, 'NX') end
end

-- Writes the pending changes, which cover about `written_count` registers, and does any maintenance that is due.
local function save_profile(now, written_count)
  flush_writes()
  if oldest_timestamp < now - HORIZON_SECONDS - GRACE_SECONDS then
    -- Sweeping must outpace writing, so the page grows with the write, and a full page calls for maintenance.
    local previous_work = work
    sweep_page(now, 256 + 32 * written_count)
    if work - previous_work >= MAX_PAGE_WORK then schedule_maintenance(0) end
  end
  if sums_fingerprint == 0 and profile_size > MAX_SIZE_WITHOUT_SUMS then rebuild_profile(now) end
end

