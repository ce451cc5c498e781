dns:
  forward: [{domain: Corp.Example.com., servers: [192.0.2.53, "192.0.2.54:8600"]}]
  hosts: [{name: git.example.com, addresses: [192.0.2.20]}]
