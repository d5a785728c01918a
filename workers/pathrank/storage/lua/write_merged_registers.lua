-- Sets registers to the values that an agent's merges give them. It keeps the agent's own entries, as displaced
-- registers. Follows profile_entries.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  a msgpack array of updates, with the fields of `RegisterUpdate` in profile_merger.py
-- Reply    the number of updates that were applied, which is limited by MAX_PAGE_WORK

profile_key = KEYS[2]
local now = tonumber(ARGV[1])
open_for_writing(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)
check_shard_keys_writable()
local had_ratings = latest_rating_at > NEVER
local added_ratings, removed_ratings = {}, {}

-- Deletes a register, and returns its timestamp, strength, names and scales.
local function delete_register(field, value)
  local timestamp, strength, names, scales, register_generation = unpack_msgpack(value)
  work = work + #names / 4 + #value / BYTES_PER_WORK_UNIT
  if timestamp <= forgotten_at then retire_register(field, timestamp, strength) end
  redis_call('HDEL', profile_key, field)
  untrack_register(field, timestamp, strength, names, scales, register_generation)
  if byte(field) == RATING_KIND then removed_ratings[#removed_ratings + 1] = value end
  return timestamp, strength, names, scales
end

local function add_register(field, is_merged, timestamp, strength, names, scales)
  if timestamp <= forgotten_at then return end
  local value = encode_register(timestamp, strength, names, scales, is_merged)
  work = work + #names / 4 + #value / BYTES_PER_WORK_UNIT
  queue_write(field, value)
  track_register(1, field, timestamp, strength, names, scales)
  if byte(field) == RATING_KIND then added_ratings[#added_ratings + 1] = value end
end

local updates, applied_count = unpack_msgpack(ARGV[2]), 0
while applied_count < #updates and work < MAX_PAGE_WORK do
  applied_count = applied_count + 1
  work = work + 4
  local register, restores_own_entry, merged_entry = unpack(updates[applied_count])
  local displaced_field = DISPLACED_PREFIX .. register
  local value, displaced_value = unpack(redis_call('HMGET', profile_key, register, displaced_field))
  local holds_own_entry = value and not is_merged_value(value)
  if value and not holds_own_entry then delete_register(register, value) end
  if restores_own_entry then
    if displaced_value and not holds_own_entry then
      add_register(register, false, delete_register(displaced_field, displaced_value))
    end
  else
    if holds_own_entry then
      if displaced_value then delete_register(displaced_field, displaced_value) end
      add_register(displaced_field, false, delete_register(register, value))
    end
    if merged_entry then add_register(register, true, unpack(merged_entry, 2)) end
  end
end

if #added_ratings + #removed_ratings > 0 then record_rating_changes(added_ratings, removed_ratings, had_ratings) end
save_profile(now, applied_count)
set_expiry(max(now, get_latest_timestamp()), now, 'NX')
return applied_count
