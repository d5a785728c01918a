-- Does one page of the work that is due on a profile in <shard>/maintenance, and schedules the next.
-- Follows profile_updates.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- Reply    nil

profile_key = KEYS[2]
local now = tonumber(ARGV[1])
open_for_writing(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)
local ttl_seconds = redis_call('TTL', profile_key)

if sums_fingerprint == 0 and not is_permanent() then
  cancel_maintenance()
elseif ttl_seconds >= 0 and ttl_seconds <= GRACE_SECONDS then
  -- By default Redis frees an expired key in its main thread, which takes seconds for a large hash.
  cancel_maintenance()
  redis_call('UNLINK', profile_key)
elseif is_rebuilding or sweep_cursor ~= '' then
  sweep_page(now, MAX_PAGE_WORK)
elseif is_permanent() then
  if oldest_timestamp < now - HORIZON_SECONDS - GRACE_SECONDS then
    sweep_page(now, MAX_PAGE_WORK)
  else
    schedule_maintenance(now + SWEEP_INTERVAL_SECONDS)
  end
else
  schedule_maintenance(now + max(ttl_seconds - GRACE_SECONDS, GRACE_SECONDS / 2))
end
