apiVersion: v2
name: shop
description: Uses what ordinary charts use, and nothing that is particular to Metropolis.
version: 1.0.0
