-- Applies a `forget` event to one page of an agent's rows: deletes each row that depends on a message sent at or before
-- the event, and subtracts its counts. Follows experiment_common.lua, which documents the layout.
--
-- KEYS[1]  the shard's key prefix
-- KEYS[2]  the shard's `rows` hash
-- ARGV[1]  the current time
-- ARGV[2]  the agent's digest
-- ARGV[3]  the timestamp of the `forget` event
-- ARGV[4]  the cursor: the reply of the previous call, or the agent's digest in the first call
-- Reply    `key_errors`, and the cursor for the next call, which is nil after the last page

-- A running script blocks the rankers' reads, so a page ends at whichever limit it reaches first.
local PAGE_SIZE = 250
local MAX_FIELDS_PER_CALL = 1000

local agent_digest = ARGV[2]
local forgotten_at = tonumber(ARGV[3])
local cursor = ARGV[4]

local erased_field_count = 0

local function subtract_row_counts(row_key)
  local encoded_fields = redis_call('HVALS', row_key)
  erased_field_count = erased_field_count + #encoded_fields
  for _, encoded_field in ipairs(encoded_fields) do accumulate_counts(encoded_field, -1) end
end

-- '(' makes a bound exclusive, and '~' sorts after every character of a row id.
local lower_bound = '(' .. cursor
local upper_bound = '(' .. agent_digest .. '~'
local row_ids = redis_call('ZRANGE', key_prefix .. 'owners', lower_bound, upper_bound, 'BYLEX', 'LIMIT', 0, PAGE_SIZE)
local next_cursor = row_ids[PAGE_SIZE] or false
for _, row_id in ipairs(row_ids) do
  local metadata = read_row_metadata(row_id)
  if not metadata or metadata.oldest_timestamp <= forgotten_at then
    try_key(subtract_row_counts, key_prefix .. 'row:' .. row_id)
    delete_row(row_id, metadata)
  end
  if erased_field_count >= MAX_FIELDS_PER_CALL then
    next_cursor = row_id
    break
  end
end
flush_changes()
return {key_errors, next_cursor}
