-- Fragment: the binary layout of the header of an agent's profile hash. The profile scripts read and write the header,
-- and the experiment scripts read `forgotten_at` from it.
--
-- The header is the hash field '#'. It holds these little-endian values, in this order. Times are epoch seconds.
--
--   sums_fingerprint       uint32  FINGERPRINT of the settings behind the stored sums, or 0 if no sums are stored
--   profile_size           uint32  one for each register, plus one for each name in a register
--   anchor_time            double  the time to which the stored sums are scaled
--   oldest_timestamp       double  a lower bound on the timestamps of the registers
--   latest_interaction_at  double  the timestamp of the latest interaction
--   latest_rating_at       double  the timestamp of the latest rating
--   forgotten_at           double  the timestamp of the latest `forget` event
--   history_weight         double  the decayed sum of the absolute weights of all interactions
--   sweep_cursor           text    the HSCAN cursor of an unfinished sweep; empty otherwise
--
-- A profile that has had a paged rebuild (see profile_updates.lua) has two more values, as in '48 g2 rebuilding':
--
--   generation             text    ' g' and the number of paged rebuilds that have started
--   is_rebuilding          text    ' rebuilding' until the latest one is finished
--
-- A profile that has one of the last two values does not expire:
--
--   mute_count             text    ' n' and the number of registers of explicit mutes, reversed and displaced ones too
--   moved_until            text    if the agent has merges: ' t' and an upper bound on the timestamps of those of which
--                                  it is the source

local PROFILE_HEADER_FIELD = '#'
local PROFILE_HEADER_FORMAT = '<IIdddddd'
local PROFILE_HEADER_SIZE = 56
local FORGOTTEN_AT_INDEX = 7

