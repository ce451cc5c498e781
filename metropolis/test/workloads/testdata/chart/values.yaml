image: metropolis.local/demo:1
webhookImage: metropolis.local/webhook:1
replicas: 3
storage: 32Mi
