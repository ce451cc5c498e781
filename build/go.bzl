"""Rules that run the installed Go toolchain, with the flags and caches that make uses.

go.mod stays the one description of the build. The price is that these rules are
not hermetic: they run outside the sandbox, in the checkout.
"""

# Bazel shows an action its sources as symbolic links, which Go will not embed.
_ENTER_CHECKOUT = 'cd "$(dirname "$(realpath go.mod)")"'

_SRCS = attr.label_list(allow_files = True, doc = "Every file that Go may read.")

def _go_binary(ctx):
    out = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.run_shell(
        inputs = ctx.files.srcs,
        outputs = [out],
        arguments = [out.path, ctx.attr.package],
        command = """
            set -e
            out=$PWD/$1
            {}
            version=$(build/version)
            build/goenv go build -ldflags "$(build/ldflags "$version")" -o "$out" "$2"
        """.format(_ENTER_CHECKOUT),
        mnemonic = "GoBuild",
        use_default_shell_env = True,
        execution_requirements = {"local": "1"},
    )
    return [DefaultInfo(executable = out)]

go_binary = rule(
    implementation = _go_binary,
    doc = "Builds one main package.",
    attrs = {"package": attr.string(mandatory = True), "srcs": _SRCS},
    executable = True,
)

def _go_test(ctx):
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, """#!/bin/sh -e
{}
# Bazel's is too long a path to hold UNIX sockets.
unset TMPDIR
exec build/unit-tests "$@"
""".format(_ENTER_CHECKOUT), is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(ctx.files.srcs))]

go_test = rule(
    implementation = _go_test,
    doc = "Runs the unit tests, or the packages given with --test_arg.",
    attrs = {"srcs": _SRCS},
    test = True,
)
