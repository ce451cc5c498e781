package cli

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
	componentcli "k8s.io/component-base/cli"
	kubectl "k8s.io/kubectl/pkg/cmd"
	kubectlutil "k8s.io/kubectl/pkg/cmd/util"
)

// kubectlConfigFile is the kubeconfig that `metroctl kubectl` keeps in a context's directory.
const kubectlConfigFile = "kubeconfig"

func newKubectlCommand(env *environment) *cobra.Command {
	return &cobra.Command{
		Use:                "kubectl [ARGUMENT...]",
		Short:              "Run kubectl against a live controller",
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// Flags before the word "kubectl" are ours, but cobra mixes them with those after it.
			ours := pflag.NewFlagSet("metroctl", pflag.ContinueOnError)
			ours.SetInterspersed(false)
			ours.SetOutput(env.stderr)
			ours.AddFlagSet(cmd.Root().PersistentFlags())
			if err := ours.Parse(env.args); err != nil {
				return err
			}
			args := ours.Args()[1:]
			if err := env.aimKubectl(cmd.Context(), needsAPIServer(args)); err != nil {
				return err
			}
			runKubectl(args)
			return nil
		},
	}
}

// needsAPIServer reports false for the commands of kubectl that should work with no cluster.
func needsAPIServer(args []string) bool {
	if i := slices.Index(args, "--"); i >= 0 {
		args = args[:i]
	}
	if len(args) == 0 || slices.Contains(args, "--help") || slices.Contains(args, "-h") {
		return false
	}
	switch args[0] {
	case "completion", "config", "help", "kuberc", "kustomize", "options", "plugin":
		return false
	case "version":
		return !slices.Contains(args, "--client") && !slices.Contains(args, "--client=true")
	}
	return true
}

// aimKubectl points kubectl, and any plugin that it starts, at the context's own kubeconfig.
func (e *environment) aimKubectl(ctx context.Context, online bool) error {
	s, err := e.connect(ctx)
	if err != nil && !online {
		return os.Setenv(clientcmd.RecommendedConfigPathEnvVar, os.DevNull)
	}
	if err != nil {
		return err
	}
	defer s.close()
	if online {
		ctx, cancel := e.limit(ctx, queryTimeout)
		defer cancel()
		host, err := s.writeKubectlConfig(ctx)
		if err != nil {
			return err
		}
		if err := os.Setenv("NO_PROXY", host+","+cmp.Or(os.Getenv("NO_PROXY"), os.Getenv("no_proxy"))); err != nil {
			return err
		}
	}
	return errors.Join(
		os.Setenv(clientcmd.RecommendedConfigPathEnvVar, s.store.Path(s.name, kubectlConfigFile)),
		os.Setenv("KUBECACHEDIR", s.store.Path(s.name, "kubectl-cache")))
}

// writeKubectlConfig names a live controller in the context's kubeconfig, and returns its address.
func (s *session) writeKubectlConfig(ctx context.Context) (string, error) {
	live, err := s.awaitAPIServer(ctx)
	if err != nil {
		return "", err
	}
	server, err := url.Parse(live.Host)
	if err != nil {
		return "", err
	}
	config, err := s.kubeconfigFor(live.Host, live.CAData)
	if err != nil {
		return "", err
	}
	// Keep what `kubectl config set-context --current --namespace` has chosen.
	entry := config.CurrentContext
	if old, err := clientcmd.LoadFromFile(s.store.Path(s.name, kubectlConfigFile)); err == nil && old.Contexts[entry] != nil {
		config.Contexts[entry].Namespace = old.Contexts[entry].Namespace
	}
	data, err := clientcmd.Write(*config)
	if err != nil {
		return "", err
	}
	return server.Hostname(), s.store.Write(s.name, kubectlConfigFile, data)
}

// runKubectl hands over the process: kubectl reads os.Args, handles signals and calls os.Exit.
func runKubectl(args []string) {
	signal.Reset(os.Interrupt, syscall.SIGTERM)
	os.Args = append([]string{"kubectl"}, args...)
	kubectlutil.CheckErr(componentcli.RunNoErrOutput(kubectl.NewDefaultKubectlCommand()))
}
