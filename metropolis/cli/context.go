package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/internal/trust/ticket"
)

// saveContext stores a context and makes it the current one.
// It fails with contexts.ErrExists rather than replace other credentials.
func (e *environment) saveContext(c *contexts.Context) error {
	store, err := contexts.DefaultStore()
	if err != nil {
		return err
	}
	if err := store.Save(c); err != nil {
		return err
	}
	return store.Use(c.Name)
}

// deleteContext removes a context and its entries in the user's kubeconfig, if there are any.
func (e *environment) deleteContext(name string) error {
	store, err := contexts.DefaultStore()
	if err != nil {
		return err
	}
	if err := store.Delete(name); err != nil {
		return err
	}
	if err := removeKubeconfig(store, name); err != nil {
		e.warnf("cannot remove %s from the kubeconfig: %v", kubeconfigEntry(name), err)
	}
	return nil
}

func newContextCommand(env *environment) *cobra.Command {
	var name string
	importer := &cobra.Command{
		Use: "import INVITATION|FILE", Short: "Accept an invitation or add an exported context, and use it", Args: arguments(1, 1),
		Long: "FILE holds an invitation from `metroctl user add`, or what `metroctl context export` printed.\nGive - to read stdin.",
		RunE: func(cmd *cobra.Command, args []string) error { return env.importContext(cmd.Context(), args[0], name) },
	}
	importer.Flags().StringVar(&name, "name", "", "the name to give it, instead of the cluster's or the one it had")

	return group("context", "Manage access to clusters",
		&cobra.Command{
			Use: "list", Short: "List the contexts", Args: arguments(0, 0),
			RunE: withStore(env.listContexts),
		},
		&cobra.Command{
			Use: "use NAME", Short: "Make a context the current one", Args: arguments(1, 1),
			ValidArgsFunction: byPosition(env.completeContexts, nil),
			RunE: withStore(func(_ context.Context, store contexts.Store, args []string) error {
				if err := store.Use(args[0]); err != nil {
					return err
				}
				return env.done("using context %s", args[0])
			}),
		},
		&cobra.Command{
			Use: "delete NAME", Short: "Forget a context and its key", Args: arguments(1, 1),
			ValidArgsFunction: byPosition(env.completeContexts, nil),
			RunE:              withStore(env.confirmAndDeleteContext),
		},
		&cobra.Command{
			Use: "export [NAME]", Short: "Print a context, with its private key", Args: arguments(0, 1),
			ValidArgsFunction: byPosition(env.completeContexts, nil),
			RunE:              withStore(env.exportContext),
		},
		importer,
	)
}

func withStore(body func(context.Context, contexts.Store, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		store, err := contexts.DefaultStore()
		if err != nil {
			return err
		}
		return body(cmd.Context(), store, args)
	}
}

func (e *environment) listContexts(_ context.Context, store contexts.Store, _ []string) error {
	type entry struct {
		Name      string   `json:"name"`
		Current   bool     `json:"current"`
		Endpoints []string `json:"endpoints"`
		Pending   bool     `json:"pending,omitempty"`
	}
	names, err := store.Names()
	if err != nil {
		return err
	}
	entries, rows := []entry{}, [][]string{{"NAME", "CURRENT", "ENDPOINTS"}}
	for _, name := range names {
		current := name == store.Current()
		c, err := store.Load(name)
		if errors.Is(err, contexts.ErrPending) {
			entries = append(entries, entry{name, current, []string{}, true})
			rows = append(rows, []string{name, yesNo(current), "(awaiting first contact)"})
			continue
		} else if err != nil {
			e.warnf("%v", err)
			continue
		}
		entries = append(entries, entry{name, current, c.Endpoints, false})
		rows = append(rows, []string{name, yesNo(current), strings.Join(c.Endpoints, ",")})
	}
	return e.show(entries, rows)
}

func (e *environment) confirmAndDeleteContext(ctx context.Context, store contexts.Store, args []string) error {
	name := args[0]
	if _, err := store.Load(name); errors.Is(err, contexts.ErrNotFound) {
		return err
	}
	if err := e.confirm(ctx, fmt.Sprintf("This erases the key of context %s. Without an exported copy, its access to the cluster is lost.", name)); err != nil {
		return err
	}
	if err := e.deleteContext(name); err != nil {
		return err
	}
	return e.done("deleted context %s", name)
}

func (e *environment) exportContext(_ context.Context, store contexts.Store, args []string) error {
	name := cmp.Or(argument(args, 0), e.contextName, store.Current())
	if name == "" {
		return errors.New("no context is in use: name the one to export")
	}
	c, err := store.Load(name)
	if err != nil {
		return err
	}
	data, err := c.Export()
	if err != nil {
		return err
	}
	return e.write(data)
}

// readImport returns what the argument of `context import` is, or names.
func (e *environment) readImport(argument string) (text string, invitation bool, err error) {
	source := e.stdin
	if argument != "-" {
		f, err := os.Open(argument)
		if err != nil {
			// So long a word is an invitation that was badly copied, which no error may quote.
			if ticket.Resembles(argument) || len(filepath.Base(argument)) > 64 {
				return argument, true, nil
			}
			return "", false, err
		}
		defer func() { _ = f.Close() }()
		source = f
	}
	data, err := io.ReadAll(io.LimitReader(source, contexts.MaxExportSize+1))
	return string(data), ticket.Resembles(string(data)), err
}

func (e *environment) importContext(ctx context.Context, path, name string) error {
	text, invitation, err := e.readImport(path)
	if err != nil {
		return err
	}
	if invitation {
		return e.acceptInvitation(ctx, text, name)
	}
	c, err := contexts.Import(strings.NewReader(text))
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	c.Name = cmp.Or(name, c.Name)
	if len(e.endpoints) > 0 {
		c.Endpoints = e.endpoints
	}
	if err := e.saveContext(c); errors.Is(err, contexts.ErrExists) {
		return fmt.Errorf("%w; choose another with --name", err)
	} else if err != nil {
		return err
	}
	return e.done("using context %s", c.Name)
}
