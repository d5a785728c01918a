-- Removes the members that were published from an outbox (see outboxes.py). A member whose score has changed stays,
-- because it was added again after it was read.
--
-- KEYS[1]  the sorted set
-- ARGV     members and their expected scores, alternating
-- Reply    nil

for i = 1, #ARGV, 2 do
  if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[i])) == tonumber(ARGV[i + 1]) then
    redis.call('ZREM', KEYS[1], ARGV[i])
  end
end
