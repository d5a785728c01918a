-- Reads one agent's path memory. Follows profile_common.lua. profile_entries.lua documents the journal.
--
-- KEYS[1]     the shard's progress hash
-- KEYS[2]     the agent's profile hash
-- ARGV[1]     the current time
-- ARGV[2]     the time to decay the sums to; the latest rating's timestamp is used if that is later
-- ARGV[3]     the requested path memory keys, 8 bytes each, concatenated
-- ARGV[4..6]  optional: the fields of the `MemoryRevision` to read
-- Reply       24-byte records, concatenated: the key, then its positive and its negative sum as little-endian doubles.
--             Keys without sums are omitted. A profile without stored sums also returns keys that were not requested.
--             Nil if the sums are being rebuilt, or if the revision cannot be restored.

local KEY_SIZE = 8
local MAX_UNDO_WORK = 10000

profile_key = KEYS[2]
local header, stamp_value = unpack(redis_call('HMGET', profile_key, PROFILE_HEADER_FIELD, RATING_STAMP_FIELD))
load_header(header, tonumber(ARGV[1]))
local stamp = decode_rating_stamp(stamp_value)
local revision_stamp = tonumber(ARGV[4]) or stamp
local revision_rated_at = tonumber(ARGV[5]) or latest_rating_at
local revision_forgotten_at = tonumber(ARGV[6]) or forgotten_at
if revision_rated_at == NEVER then return '' end
if revision_forgotten_at ~= forgotten_at or revision_rated_at > latest_rating_at then return nil end
local read_at = max(tonumber(ARGV[2]), revision_rated_at)

local cutoff = NEVER
-- With stored sums, only the requested keys have complete sums in the accumulator.
local memory_keys = sum_names
if has_current_sums() then
  local packed_keys = ARGV[3]
  local substring = string.sub
  memory_keys = {}
  for i = 1, #packed_keys / KEY_SIZE do
    local last = KEY_SIZE * i
    memory_keys[i] = substring(packed_keys, last - KEY_SIZE + 1, last)
  end
  load_stored_sums('M', memory_keys)
elseif fits_in_page() then
  anchor_time = read_at
  cutoff = read_at - HORIZON_SECONDS
  accumulate_all_registers(true, read_at)
else
  return nil
end

local function accumulate_ratings(sign, register_values)
  for _, value in ipairs(register_values) do
    local timestamp, strength, names = unpack_msgpack(value)
    if timestamp > forgotten_at and timestamp >= cutoff then
      accumulate_register(false, sign, 'r', timestamp, strength, names)
    end
  end
end

local journal_index = 0
while stamp ~= revision_stamp do
  local element = work < MAX_UNDO_WORK and redis_call('LINDEX', get_agent_key('journal'), journal_index)
  if not element then return nil end
  local previous_stamp, next_stamp, added_values, replaced_values = unpack_msgpack(element)
  if next_stamp ~= stamp then return nil end
  accumulate_ratings(-1, added_values)
  accumulate_ratings(1, replaced_values)
  stamp = previous_stamp
  journal_index = journal_index + 1
end

local records = {}
local decay = 1 / compute_anchor_scale(read_at)
for _, memory_key in ipairs(memory_keys) do
  if positive_sums[memory_key] then
    local positive, negative = positive_sums[memory_key] * decay, negative_sums[memory_key] * decay
    -- A rounding error would reveal that a later rating was undone.
    if positive < EPSILON then positive = 0 end
    if negative < EPSILON then negative = 0 end
    records[#records + 1] = pack_struct('<c8dd', memory_key, positive, negative)
  end
end
return table.concat(records)
