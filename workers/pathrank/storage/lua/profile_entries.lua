-- Fragment: applies entries to a profile. It follows profile_updates.lua. An entry is the array
-- [register, timestamp, strength, names, scales or nil].
--
-- The list <shard>/journal:<agent_id> lets read_path_memory.lua undo the latest writes of ratings. Each element, newest
-- first, is a sequence of msgpack values: the rating stamps before and after one write, the register values that it
-- added, and those that it replaced.

local FORGET_REGISTER = '!'
local MERGE_KIND = byte('<')
local JOURNAL_LENGTH = 64
local JOURNAL_TTL_SECONDS = 60

local server_time = get_server_time()
-- The entries of the open profile that profile_merger.py must follow up, each as [register, timestamp].
local merge_triggers = {}

-- Lua's comparison operators follow the server's locale, so strings are compared byte by byte.
local function is_bytewise_greater(left, right)
  for i = 1, min(#left, #right) do
    if byte(left, i) ~= byte(right, i) then return byte(left, i) > byte(right, i) end
  end
  return #left > #right
end

-- Orders two entries with equal timestamps, so that the result does not depend on their order of arrival. Returns true
-- if the new entry wins: by the lower strength, then by the greater names, then by the greater scales.
local function wins_tie(new_strength, new_names, new_scales, old_strength, old_names, old_scales)
  if new_strength ~= old_strength then return new_strength < old_strength end
  for i = 1, min(#new_names, #old_names) do
    if new_names[i] ~= old_names[i] then return is_bytewise_greater(new_names[i], old_names[i]) end
  end
  if #new_names ~= #old_names then return #new_names > #old_names end
  if not (new_scales and old_scales) then return new_scales ~= nil end
  for i = 1, #old_scales do
    if new_scales[i] ~= old_scales[i] then return new_scales[i] > old_scales[i] end
  end
  return false
end

-- Advances the rating stamp. It derives from the clock, so that it does not repeat after Redis has lost state.
local function record_rating_changes(added_values, replaced_values, had_ratings)
  local previous_stamp = had_ratings and decode_rating_stamp(redis_call('HGET', profile_key, RATING_STAMP_FIELD)) or 0
  local stamp = max(math.floor(server_time * 1e6), previous_stamp + 1)
  queue_write(RATING_STAMP_FIELD, pack_struct('<d', stamp))
  -- The state before the first rating is empty, so it needs no journal.
  if not had_ratings then return end
  local journal_key = get_agent_key('journal')
  -- LPUSH fails while the shard's Cluster slot migrates. A read detects the missing element.
  local length = redis.pcall('LPUSH', journal_key, pack_msgpack(previous_stamp, stamp, added_values, replaced_values))
  if type(length) ~= 'number' then return end
  if length > JOURNAL_LENGTH then redis_call('LTRIM', journal_key, 0, JOURNAL_LENGTH - 1) end
  redis_call('EXPIRE', journal_key, JOURNAL_TTL_SECONDS)
end

-- Erases everything in the open profile that is not later than `timestamp`.
local function apply_forget(timestamp, now)
  redis_call('UNLINK', get_agent_key('journal'))
  redis_call('HDEL', profile_key, RATING_STAMP_FIELD)
  -- Explicit mutes have records in the state topic, so a profile that may hold some is erased register by register.
  local may_be_permanent = is_permanent() or redis_call('TTL', profile_key) == -1
  local erases_all = timestamp >= max(latest_interaction_at, latest_rating_at) and not may_be_permanent
  forgotten_at = timestamp
  if erases_all and not fits_in_page() then
    cancel_maintenance()
    -- UNLINK frees the memory in another thread.
    redis_call('UNLINK', profile_key)
    load_header(false, now)
    forgotten_at = timestamp
    flush_writes()
  elseif timestamp < oldest_timestamp and not may_be_permanent then
    flush_writes()
  else
    rebuild_profile(now)
  end
  local expiry_start = max(now, get_latest_timestamp())
  set_expiry(expiry_start, now, 'NX')
  set_expiry(expiry_start, now, 'GT')
end

-- For an agent with merges: returns the field of its own entry for `register`, whose value is `value`, and its value.
local function locate_own_entry(register, value, queued_values)
  if value and not is_merged_value(value) then return register, value end
  local field = DISPLACED_PREFIX .. register
  local displaced_value = queued_values and queued_values[field] or redis_call('HGET', profile_key, field)
  return (value or displaced_value) and field or register, displaced_value
end

-- The header field, followed by the register of each entry. The table is reused for every agent.
local fields_to_fetch = {PROFILE_HEADER_FIELD}

-- Applies `entries[first]` to `entries[last]` to the profile at `profile_key`, but stops once `work` exceeds
-- `max_work`. Returns the index of the last entry that it applied, and the change of `profile_size`.
local function apply_entries(entries, first, last, now, max_work)
  local field_offset = 2 - first
  for i = first, last do fields_to_fetch[i + field_offset] = entries[i][1] end
  local stored_values = fetch_fields(fields_to_fetch, last + field_offset)
  local header = stored_values[1]
  open_for_writing(header, now)
  local cutoff = now - HORIZON_SECONDS
  local previous_latest_timestamp = get_latest_timestamp()
  local previous_size = profile_size
  local had_ratings = latest_rating_at > NEVER
  local was_permanent = is_permanent()
  local new_forgotten_at = forgotten_at
  -- Values that earlier entries of this call have queued. They take precedence over `stored_values`.
  local queued_values = last > first and {}
  local added_ratings, replaced_ratings

  for i = first, last do
    local register, timestamp, strength, names, scales = unpack(entries[i])
    if register == FORGET_REGISTER then
      -- A `forget` that is older than the horizon erases no interaction, but it still withdraws a model.
      if timestamp > new_forgotten_at then new_forgotten_at = timestamp end
      -- Its record outlives those that it erases, as the profile's marker does.
      schedule_tombstone(register, timestamp, strength, max(timestamp + HORIZON_SECONDS, now + GRACE_SECONDS))
      if moved_until then merge_triggers[#merge_triggers + 1] = {register, timestamp} end
    elseif byte(register) == MERGE_KIND then
      merge_triggers[#merge_triggers + 1] = {register, timestamp}
    elseif timestamp <= new_forgotten_at then
      retire_register(register, timestamp, strength)
    elseif timestamp >= cutoff or is_mute_register(register) then
      local old_value = queued_values and queued_values[register] or stored_values[i + field_offset]
      if moved_until then
        local field
        field, old_value = locate_own_entry(register, old_value, queued_values)
        -- This does not depend on whether the entry is new, so that a redelivery completes an interrupted merge.
        if field ~= register or timestamp <= moved_until then
          merge_triggers[#merge_triggers + 1] = {register, timestamp}
        end
        register = field
      end
      local should_write = true
      if old_value then
        local old_timestamp, old_strength, old_names, old_scales, old_generation = unpack_msgpack(old_value)
        work = work + #old_names / 4 + #old_value / BYTES_PER_WORK_UNIT
        should_write = timestamp > old_timestamp
          or (timestamp == old_timestamp and wins_tie(strength, names, scales, old_strength, old_names, old_scales))
        if should_write then
          retire_register(register, old_timestamp, old_strength)
          untrack_register(register, old_timestamp, old_strength, old_names, old_scales, old_generation)
        elseif timestamp ~= old_timestamp or strength ~= old_strength then
          retire_register(register, timestamp, strength)
        end
      end
      if should_write then
        local value = encode_register(timestamp, strength, names, scales)
        if queued_values then queued_values[register] = value end
        queue_write(register, value)
        track_register(1, register, timestamp, strength, names, scales)
        if byte(register) == RATING_KIND then
          if not added_ratings then added_ratings, replaced_ratings = {}, {} end
          added_ratings[#added_ratings + 1] = value
          if old_value then replaced_ratings[#replaced_ratings + 1] = old_value end
        end
      end
    end
    if work > max_work then
      last = i
      break
    end
  end

  if pending_write_count > 0 then
    if added_ratings then record_rating_changes(added_ratings, replaced_ratings, had_ratings) end
    local latest_timestamp = get_latest_timestamp()
    save_profile(now, last - first + 1)
    if not header or is_permanent() ~= was_permanent then
      set_expiry(latest_timestamp, now, 'NX')
    elseif latest_timestamp - latest_timestamp % GRACE_SECONDS > previous_latest_timestamp then
      -- The TTL is extended once in each grace period.
      set_expiry(latest_timestamp, now, 'GT')
    end
  end
  if new_forgotten_at > forgotten_at then apply_forget(new_forgotten_at, now) end
  return last, profile_size - previous_size
end

