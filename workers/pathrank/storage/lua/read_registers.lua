-- Reads one page of the registers of a profile that are neither forgotten nor expired. Follows profile_common.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the cursor, which is 0 for the first page
-- ARGV[3]  'all', 'merged' for those that a merge wrote, or 'named' for those in ARGV[4], displaced or not
-- ARGV[4]  for 'named': a msgpack array of register names
-- Reply    a msgpack array: the next cursor, which is '0' at the end, and an array of [entry, whether a merge wrote it]

profile_key = KEYS[2]
local now, cursor, selection = tonumber(ARGV[1]), ARGV[2], ARGV[3]
load_header(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), now)

local registers = {}
local function collect_register(field, value)
  if not (value and KIND_WEIGHTS[byte(field)]) then return end
  local timestamp, strength, names, scales, _, is_merged = unpack_msgpack(value)
  work = work + #names / 4
  if is_live(field, timestamp, now) and (is_merged or selection ~= 'merged') then
    registers[#registers + 1] = {{field, timestamp, strength, names, scales or nil}, is_merged or false}
  end
end

if selection == 'named' then
  local names, index = unpack_msgpack(ARGV[4]), tonumber(cursor)
  while index < #names and work < MAX_PAGE_WORK do
    index = index + 1
    local fields = {names[index], DISPLACED_PREFIX .. names[index]}
    for i, value in ipairs(fetch_fields(fields, 2)) do
      work = work + 1 + (value and #value or 0) / BYTES_PER_WORK_UNIT
      collect_register(fields[i], value)
    end
  end
  cursor = index < #names and tostring(index) or '0'
else
  cursor = scan_page(cursor, MAX_PAGE_WORK, collect_register)
end
return pack_msgpack({cursor, registers})
