version: v2
lint:
  use: [STANDARD]
  except:
    # The services are named for the parts of the system: Curator, not CuratorService.
    - SERVICE_SUFFIX
breaking:
  use: [FILE]
