-- Applies entries to the profiles of one shard, and then records the Kafka offsets that they cover. It stops early,
-- without recording offsets, once it has done MAX_WRITE_WORK. Nor does it record them if it returns merge triggers.
-- Follows profile_entries.lua.
--
-- Stored layout. The shard's progress hash, <shard>, has these fields. A partition name is <topic kind>/<number>.
--
--   format        STATE_FORMAT
--   fingerprint   the FINGERPRINT for which the maintenance of all profiles with stored sums was last scheduled
--   o<partition>  the offset below which every record of the partition has been applied
--   w<partition>  the partition's lease: the latest server time at which that offset is known to have been the end of
--                 the partition, or 0 if the lease is invalid
--   whole_at      the shard's lease: the earliest lease of all partitions, or 0 if one of them has none
--
-- KEYS[1]   the shard's progress hash
-- KEYS[2..] the profile hash of each agent
-- ARGV[1]   the current time
-- ARGV[2]   a msgpack array with an array of entries for each agent, in the order of KEYS
-- ARGV[3]   a msgpack array of offset ranges: [partition name, start offset, end offset, current age or nil]
-- ARGV[4]   the total number of partitions, or 0 to leave the shard's lease unrenewed
-- ARGV[5]   the seconds to add to each current age
-- Reply     the fields of `_WriteReply` in profile_writer.py

local MAX_WRITE_WORK = 3200
-- Bounds the old values that are fetched at once, and the size of a journal element.
local MAX_ENTRIES_PER_STEP = 16

local now = tonumber(ARGV[1])
local stored_format = redis_call('HGET', progress_key, 'format')
if not stored_format then
  redis_call('HSET', progress_key, 'format', STATE_FORMAT)
elseif stored_format ~= STATE_FORMAT then
  return {stored_format, 0, {}, {}, {}, {}}
end

local agent_errors, oversized_agents, triggers_by_agent = {}, {}, {}

-- Returns whether the cause of `message` is the content of a key, which a retry would not change.
local function is_data_error(message)
  return message:find('^WRONGTYPE') or message:find('^user_script:%d+:')
end

-- Returns the number of entries, in the order of ARGV[2], that remain to be applied.
local function apply_all_entries(entries_by_agent)
  local remaining_count = 0
  for agent_index = 1, #entries_by_agent do
    profile_key = KEYS[agent_index + 1]
    local entries = entries_by_agent[agent_index]
    local entry_count, applied_count = #entries, 0
    while applied_count < entry_count and work <= MAX_WRITE_WORK do
      local last = min(applied_count + MAX_ENTRIES_PER_STEP, entry_count)
      local is_applied, result, growth = pcall(apply_entries, entries, applied_count + 1, last, now, MAX_WRITE_WORK)
      if is_applied then
        applied_count = result
        if profile_size > MAX_PROFILE_SIZE and profile_size - growth <= MAX_PROFILE_SIZE then
          oversized_agents[#oversized_agents + 1] = agent_index - 1
        end
      else
        local message = type(result) == 'table' and result.err or result
        if not is_data_error(message) then error(redis.error_reply(message)) end
        agent_errors[#agent_errors + 1] = {agent_index - 1, message}
        applied_count = entry_count
        positive_sums, sum_count, pending_write_count, mute_changes = {}, 0, 0, nil
      end
    end
    if #merge_triggers > 0 then
      triggers_by_agent[#triggers_by_agent + 1] = {agent_index - 1, pack_msgpack(merge_triggers)}
      merge_triggers = {}
    end
    remaining_count = remaining_count + entry_count - applied_count
  end
  return remaining_count
end

-- Returns [partition name, applied offset] for each range that starts after the applied offset.
local function record_offsets(offset_ranges, elapsed_seconds)
  local offset_gaps = {}
  for _, offset_range in ipairs(offset_ranges) do
    local partition_name, start_offset, end_offset, current_age_seconds = unpack(offset_range)
    local offset_field, lease_field = 'o' .. partition_name, 'w' .. partition_name
    local stored = redis_call('HMGET', progress_key, offset_field, lease_field)
    local applied_offset = tonumber(stored[1]) or 0
    if applied_offset < start_offset then
      offset_gaps[#offset_gaps + 1] = {partition_name, applied_offset}
      redis_call('HSET', progress_key, lease_field, 0, 'whole_at', 0)
    else
      redis_call('HSET', progress_key, offset_field, string.format('%d', end_offset))
      if current_age_seconds then
        -- A lease never moves back, because readers take that as a loss of writes.
        local lease = max(server_time - current_age_seconds - elapsed_seconds, tonumber(stored[2]) or 0)
        redis_call('HSET', progress_key, lease_field, lease)
      end
    end
  end
  return offset_gaps
end

local function renew_shard_lease(partition_count)
  local progress = redis_call('HGETALL', progress_key)
  local lease_count = 0
  local earliest_lease = server_time
  for i = 1, #progress, 2 do
    local field, value = progress[i], progress[i + 1]
    -- The slash in a partition name distinguishes its lease from `whole_at`.
    if field:find('^w.*/') then
      lease_count = lease_count + 1
      earliest_lease = min(earliest_lease, tonumber(value))
    end
  end
  redis_call('HSET', progress_key, 'whole_at', lease_count >= partition_count and earliest_lease or 0)
end

local remaining_count = apply_all_entries(unpack_msgpack(ARGV[2]))
local offset_gaps = {}
if remaining_count == 0 and #triggers_by_agent == 0 then
  offset_gaps = record_offsets(unpack_msgpack(ARGV[3]), tonumber(ARGV[5]))
  local partition_count = tonumber(ARGV[4])
  if partition_count > 0 then renew_shard_lease(partition_count) end
end
return {STATE_FORMAT, remaining_count, offset_gaps, agent_errors, oversized_agents, triggers_by_agent}
