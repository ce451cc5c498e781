package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/cli/internal/contexts"
)

// byPosition completes the first argument with first, and later ones with rest, which may be nil.
func byPosition(first, rest cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		switch {
		case len(args) == 0:
			return first(cmd, args, typed)
		case rest != nil:
			return rest(cmd, args, typed)
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}

func completeFlag(cmd *cobra.Command, flag string, complete cobra.CompletionFunc) {
	// This fails only if the flag's name is misspelt here.
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, complete))
}

func completeWords(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

func completeFiles(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveDefault
}

func completeRoles(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	earlier := typed[:strings.LastIndex(typed, ",")+1]
	var words []string
	for _, r := range []role{consensusMember, kubernetesController, kubernetesWorker, "cm", "kc", "kw", "etcd", "control-plane", "worker"} {
		words = append(words, earlier+string(r))
	}
	return offer(words, nil, typed)
}

// completeNodes offers remembered names, so that the shell never waits on the network.
func (e *environment) completeNodes(_ *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	store, err := contexts.DefaultStore()
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	c, err := store.Load(cmp.Or(e.contextName, store.Current()))
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	var names []string
	for _, node := range c.Nodes {
		names = append(names, node.Name)
	}
	return offer(names, args, typed)
}

func (e *environment) completeContexts(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	var names []string
	if store, err := contexts.DefaultStore(); err == nil {
		names, _ = store.Names() // A shell has no place to show an error.
	}
	return offer(names, nil, typed)
}

func offer(words, used []string, typed string) ([]string, cobra.ShellCompDirective) {
	return slices.DeleteFunc(words, func(word string) bool {
		return !strings.HasPrefix(word, typed) || slices.Contains(used, word) || word != printable(word)
	}), cobra.ShellCompDirectiveNoFileComp
}
