# There is nothing to fetch: the rules in build/go.bzl use the installed Go toolchain.
workspace(name = "metropolis")
