# Written by generate.py from the message types.
asyncapi: 3.0.0
info:
  title: pathrank
  version: 0.1.0
  description: Ranks graph paths for one reader. Match a ranking to its request on agent_id and request_id; it may be delivered
    more than once. The prefix of the topics is a setting.
defaultContentType: application/json
servers:
  local:
    host: localhost:9092
    protocol: kafka
channels:
  events:
    address: pathrank.events
    messages:
      event:
        summary: What a reader did with an item.
        payload:
          $ref: ./json/event.schema.json
        bindings:
          kafka:
            key:
              type: string
              description: The agent_id. No result depends on it.
        examples:
        - name: save
          payload:
            agent_id: ada
            type: save
            item_id: post:1
            timestamp: '2027-01-04T12:00:00Z'
            features:
              topic:deploy: 1.0
              source:lwn: 0.5
        - name: unsave
          payload:
            agent_id: ada
            type: unsave
            item_id: post:1
            timestamp: 1799064060
        - name: forget
          payload:
            agent_id: ada
            type: forget
  feedback:
    address: pathrank.feedback
    messages:
      feedback:
        summary: How useful a served path was. `path` and `relations` are copied from the result.
        payload:
          $ref: ./json/feedback.schema.json
        bindings:
          kafka:
            key:
              type: string
              description: The agent_id. No result depends on it.
        examples:
        - name: useful
          payload:
            agent_id: ada
            request_id: r1
            path:
            - app
            - cdn
            - cli
            rating: 1.0
            relations:
            - uses
            - requires
            timestamp: '2027-01-04T12:01:00Z'
  requests:
    address: pathrank.requests
    messages:
      request:
        summary: 'Candidates to rank: `paths` over `edges`, `roots` to expand over `edges`, or `nodes` alone.'
        payload:
          $ref: ./json/request.schema.json
        bindings:
          kafka:
            key:
              type: string
              description: The agent_id. No result depends on it.
        examples:
        - name: expand
          payload:
            request_id: r1
            agent_id: ada
            session_id: s1
            timestamp: '2027-01-04T12:00:30Z'
            query: how do we deploy
            roots:
            - app
            nodes:
            - id: cdn
              similarity: 0.4
              signals:
                bm25: 3.1
            - id: cli
              type: tool
              similarity: 0.8
              features:
              - topic:deploy
              published_at: '2027-01-03T09:00:00Z'
              text: How to deploy
              community: '3'
              density: 12
              mentions: 40
            edges:
            - source: app
              target: cdn
              type: uses
              confidence: 0.9
              strength: 0.8
              association_weight: 0.6
              created_at: '2026-11-01T00:00:00Z'
              traversal_count: 4
            - source: cdn
              target: cli
              type: requires
        - name: paths
          payload:
            request_id: r2
            agent_id: ada
            nodes:
            - id: cdn
              similarity: 0.4
              signals:
                bm25: 3.1
            - id: cli
              type: tool
              similarity: 0.8
              features:
              - topic:deploy
              published_at: '2027-01-03T09:00:00Z'
              text: How to deploy
              community: '3'
              density: 12
              mentions: 40
            edges:
            - source: app
              target: cdn
              type: uses
              confidence: 0.9
              strength: 0.8
              association_weight: 0.6
              created_at: '2026-11-01T00:00:00Z'
              traversal_count: 4
            - source: cdn
              target: cli
              type: requires
            paths:
            - - 0
            - - 0
              - 1
        - name: shelf
          payload:
            request_id: r3
            agent_id: ada
            nodes:
            - id: cdn
              similarity: 0.4
              signals:
                bm25: 3.1
            - id: cli
              type: tool
              similarity: 0.8
              features:
              - topic:deploy
              published_at: '2027-01-03T09:00:00Z'
              text: How to deploy
              community: '3'
              density: 12
              mentions: 40
            limit: 10
            exclude:
            - cdn
  rankings:
    address: pathrank.rankings
    messages:
      ranking:
        summary: The answer to one request. `error` is set, and the lists are empty, if the request was refused.
        payload:
          $ref: ./json/ranking.schema.json
        bindings:
          kafka:
            key:
              type: string
              description: The agent_id. No result depends on it.
        headers:
          type: object
          properties:
            pathrank.asked_at:
              type: string
              description: The earlier of the request's timestamp and record time, in epoch ms.
        examples:
        - name: static
          payload:
            request_id: r1
            agent_id: ada
            session_id: s1
            arm: static
            rollout: null
            model: null
            blend: null
            fallback: null
            personalised: true
            partial: false
            error: null
            primaries:
            - id: app
              path:
              - app
              relations: []
              score: 1.0
              static_score: 1.0
              parts:
                similarity: null
                decay: 1.0
                structure: 1.0
                relevance: 1.0
                affinity: 1.0
                freshness: 1.0
                dampening: 1.0
            related:
            - id: cli
              path:
              - app
              - cdn
              - cli
              relations:
              - uses
              - requires
              score: 0.8752
              static_score: 0.8752
              parts:
                similarity: 0.8
                decay: 0.49
                structure: 0.2117
                relevance: 0.47
                affinity: 1.3911
                freshness: 1.3385
                dampening: 1.0
            - id: cdn
              path:
              - app
              - cdn
              relations:
              - uses
              score: 0.3577
              static_score: 0.3577
              parts:
                similarity: 0.4
                decay: 0.7
                structure: 0.3024
                relevance: 0.3577
                affinity: 1.0
                freshness: 1.0
                dampening: 1.0
            constraints: []
            stats:
              pruned_by_floor: 0
              muted: 0
              excluded: 0
              too_long: 0
              over_bound: 0
        - name: refused
          payload:
            request_id: r4
            agent_id: ada
            session_id: null
            arm: static
            rollout: null
            model: null
            blend: null
            fallback: null
            personalised: true
            partial: false
            error: 'paths[0]: edge 0 does not start where edge 1 ends'
            primaries: []
            related: []
            constraints: []
            stats:
              pruned_by_floor: 0
              muted: 0
              excluded: 0
              too_long: 0
              over_bound: 0
  shadow:
    address: pathrank.shadow
    messages:
      shadow:
        summary: The static and the model's ranking of the same candidates. With a `fallback`, both orders are static.
        payload:
          $ref: ./json/shadow.schema.json
        bindings:
          kafka:
            key:
              type: string
              description: The agent_id. No result depends on it.
        headers:
          type: object
          properties:
            pathrank.asked_at:
              type: string
              description: The earlier of the request's timestamp and record time, in epoch ms.
        examples:
        - name: scored
          payload:
            request_id: r1
            agent_id: ada
            model: 0123456789ab
            fallback: null
            latency_ms: 0.8
            suppressed_constraints: 0
            static_order:
            - cli
            - cdn
            model_order:
            - cdn
            - cli
            paths:
            - path:
              - app
              - cdn
              - cli
              relations:
              - uses
              - requires
              score: 0.41
              static_score: 0.8752
              explanation:
                dominant_edge: 1
                dominant_feature: association_weight
                community_crossing_penalty: 0.0
                hop_count_factor: 0.95
            - path:
              - app
              - cdn
              relations:
              - uses
              score: 0.82
              static_score: 0.3577
              explanation:
                dominant_edge: 0
                dominant_feature: confidence
                community_crossing_penalty: 0.0
                hop_count_factor: 1.0
            signals:
              cli:
                best_path_ssm_score: 0.41
                path_hop_count: 2
                min_edge_confidence: 0.9
                community_crossings: 0
              cdn:
                best_path_ssm_score: 0.82
                path_hop_count: 1
                min_edge_confidence: 0.9
                community_crossings: 0
        - name: fallback
          payload:
            request_id: r1
            agent_id: ada
            model: 0123456789ab
            fallback: timeout
            latency_ms: 10.2
            suppressed_constraints: 0
            static_order:
            - cli
            - cdn
            model_order:
            - cli
            - cdn
            paths: []
            signals: {}
  dead-letters:
    address: pathrank.dead-letters
    messages:
      dead-letter:
        summary: A refused record, with its own key, bytes and record time.
        contentType: application/octet-stream
        headers:
          type: object
          properties:
            pathrank.reason:
              type: string
              description: The field at fault, and what is wrong with it.
            pathrank.topic:
              type: string
              description: The topic that holds the refused record.
            pathrank.partition:
              type: string
              description: Its partition.
            pathrank.offset:
              type: string
              description: Its offset.
            pathrank.truncated:
              type: string
              description: Present if the record was too large to copy, so that only its start is here.
        payload:
          type: string
          format: binary
operations:
  events:
    action: receive
    channel:
      $ref: '#/channels/events'
  feedback:
    action: receive
    channel:
      $ref: '#/channels/feedback'
  requests:
    action: receive
    channel:
      $ref: '#/channels/requests'
    reply:
      channel:
        $ref: '#/channels/rankings'
  rankings:
    action: send
    channel:
      $ref: '#/channels/rankings'
  shadow:
    action: send
    channel:
      $ref: '#/channels/shadow'
  dead-letters:
    action: send
    channel:
      $ref: '#/channels/dead-letters'
