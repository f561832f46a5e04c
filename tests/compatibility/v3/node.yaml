listen: {port: 0}
storage: storage
quiet_seconds: 1
retention: {days: forever}
monitoring: {label_share: 100%}
web: {users: users.yaml, port: 0}
models:
  - {bundle: bundle, drafter: top_class, gate: bundle}
destinations:
  - {ae_title: PACS, host: 127.0.0.1, port: PACS_PORT}
