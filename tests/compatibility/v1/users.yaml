users:
- login: jane
  password: scrypt$6bf83669521f04d1177e16443ded7f23$0c913ffd16f2fa4fb5bb63a7b53e840341710bd59476e51c53589f9fc2621787
  roles:
  - admin
