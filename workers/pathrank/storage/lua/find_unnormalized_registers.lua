-- Reads one page of a format-1 profile, and returns the interactions whose item id or features may not be in NFC.
-- It also adds a profile with stored sums to <shard>/maintenance. Follows profile_updates.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the HSCAN cursor
-- Reply    a msgpack array: the next cursor, and an array of [SHA-1 of the register's value, entry]

-- Text of characters below U+0300 is in NFC. In UTF-8, every other character starts with one of these bytes.
local CANDIDATE_PATTERN = '[\204-\255]'

profile_key = KEYS[2]
local now = tonumber(ARGV[1])
load_header(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)
if sums_fingerprint ~= 0 and ARGV[2] == '0' then schedule_maintenance(now) end

local candidates = {}
local function collect_candidate(field, value)
  local kind = byte(field)
  if not KIND_WEIGHTS[kind] or kind == RATING_KIND or SESSION_KINDS[kind] then return end
  local timestamp, strength, names, scales = unpack_msgpack(value)
  work = work + #names
  if (field .. table.concat(names)):find(CANDIDATE_PATTERN) then
    candidates[#candidates + 1] = {redis.sha1hex(value), {field, timestamp, strength, names, scales or nil}}
  end
end

local cursor = scan_page(ARGV[2], MAX_PAGE_WORK, collect_candidate)
return pack_msgpack({cursor, candidates})
