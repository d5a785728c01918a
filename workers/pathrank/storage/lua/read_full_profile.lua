-- Reads one page of the terms whose sums are an agent's feature weights, and of its explicit mutes.
-- Follows profile_common.lua.
--
-- KEYS[1]  the shard's progress hash
-- KEYS[2]  the agent's profile hash
-- ARGV[1]  the current time
-- ARGV[2]  the time to decay the weights to; the first page uses the latest interaction's timestamp if that is later
-- ARGV[3]  the HSCAN cursor
-- ARGV[4]  1 to use the stored sums if they are current, or 0 to use the registers
-- Reply    a msgpack array with the fields of `_Page` in full_profile.py

profile_key = KEYS[2]
load_header(redis_call('HGET', profile_key, PROFILE_HEADER_FIELD), tonumber(ARGV[1]))
local read_at, cursor = tonumber(ARGV[2]), ARGV[3]
if cursor == '0' then read_at = max(read_at, latest_interaction_at) end
local uses_sums = ARGV[4] == '1' and has_current_sums()
local cutoff = read_at - HORIZON_SECONDS
local sum_decay = 1 / compute_anchor_scale(read_at)

local terms, mute_entries = {}, {}
local function collect_term(field, value)
  local kind = byte(field)
  if uses_sums and kind == FEATURE_SUM_KIND then
    local positive, negative = decode_sums(value)
    terms[#terms + 1] = {field, positive * sum_decay, negative * sum_decay, {field:sub(2)}}
  elseif kind == FEATURE_MUTE_KIND or kind == ITEM_MUTE_KIND then
    local timestamp, strength = unpack_msgpack(value)
    if timestamp > forgotten_at then mute_entries[#mute_entries + 1] = {field, timestamp, strength, {}} end
  elseif KIND_WEIGHTS[kind] and kind ~= RATING_KIND and kind ~= DISPLACED_KIND then
    local timestamp = decode_timestamp(value)
    -- The stored sums include interactions that are older than the horizon until a sweep removes them.
    if timestamp > forgotten_at and (timestamp < cutoff) == uses_sums then
      local _, strength, names, scales = unpack_msgpack(value)
      local weight = (kind == CUSTOM_KIND and get_custom_weight(field) or KIND_WEIGHTS[kind]) * strength
      local decay = (uses_sums and -1 or 1) * 2 ^ ((timestamp - read_at) / HALF_LIFE_SECONDS)
      terms[#terms + 1] = {field, max(weight, 0) * decay, max(-weight, 0) * decay, names, scales or nil}
      work = work + #names / 4
    end
  end
end

cursor = scan_page(cursor, MAX_PAGE_WORK, collect_term)
return pack_msgpack({cursor, read_at, uses_sums, terms, mute_entries})
