"""Everything that pathrank keeps in Redis. Every write is idempotent.

- `connection`: the client of a Redis server or Cluster, sharding and script calls
- `profile_store`: agents' profiles (affinity, mutes and path memory), through the modules of the next four lines
- `entries`, `profile_writer`, `profile_merger`: convert messages to entries, write them, and apply merges
- `full_profile`, `registers`, `agent_export`: read an entire profile in pages
- `profile_scripts`, `profile_maintenance`, `profile_migration`: the scripts, background work, and format 1 conversion
- `state_records`, `outboxes`: the records of the state topic, and those that wait to be published
- `experiment_store`, `offsets`: the rows and counters with which models are compared, and the offsets that they cover
- `key_errors`: the reports of keys that evaluation cannot use
- `health_store`: workers' heartbeats and traffic counts, and the latest training run
- `blocking`: synchronous access for commands
- `scripts` and `lua/`: the scripts, whose header comments document the stored layout
"""
