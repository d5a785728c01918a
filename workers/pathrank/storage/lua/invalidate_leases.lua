-- Invalidates every lease of one shard, so that its state counts as incomplete until the ingest workers renew them.
-- write_profiles.lua documents the progress hash, in which the leases are the fields that start with 'w'.
--
-- A Redis that rejects writes still runs a script without a shebang, up to its first write. Expired leases are left as
-- they are, so on such a server this script succeeds once all of them have expired.
--
-- KEYS[1]  the shard's progress hash
-- ARGV[1]  the duration of a lease in seconds
-- Reply    nil

local progress_key = KEYS[1]
local expired_before = redis.call('TIME')[1] - ARGV[1]
local progress = redis.call('HGETALL', progress_key)
for i = 1, #progress, 2 do
  if progress[i]:find('^w') and tonumber(progress[i + 1]) >= expired_before then
    redis.call('HSET', progress_key, progress[i], 0)
  end
end
