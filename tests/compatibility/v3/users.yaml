users:
- login: jane
  password: scrypt$e14712783f1b71d698601b2f09e2a747$65c85ad97e93b70898227735e19a25ab44e817a14577fb94d2aeba3ae86e470d
  roles:
  - admin
