-- Reads the heartbeats that write_heartbeat.lua has stored. The script is not flagged `no-writes`, so that it fails on
-- a server that rejects writes, where every heartbeat is old although the workers run.
--
-- KEYS[1]  the hash of heartbeats
-- Reply    the server's TIME, and the HGETALL reply

return {redis.call('TIME'), redis.call('HGETALL', KEYS[1])}
