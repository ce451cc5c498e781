package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func newTicketCommand(env *environment) *cobra.Command {
	return group("ticket", "Manage the tickets with which nodes join",
		newTicketCreateCommand(env),
		&cobra.Command{
			Use: "list", Short: "List the tickets that have not expired", Args: arguments(0, 0),
			RunE: env.withSession(queryTimeout, listTickets),
		},
		&cobra.Command{
			Use: "revoke ID...", Short: "Stop tickets from admitting more nodes", Args: arguments(1, unlimited),
			RunE: env.withSession(queryTimeout, revokeTickets),
		},
	)
}

func newTicketCreateCommand(env *environment) *cobra.Command {
	request := &pb.CreateTicketRequest{}
	var lifetime time.Duration
	var roles string
	cmd := &cobra.Command{
		Use:     "create",
		Short:   "Print a new ticket",
		Example: "  metroctl ticket create --uses 0 --roles kw --auto-approve",
		Args:    arguments(0, 0),
		PreRunE: func(*cobra.Command, []string) error {
			if lifetime <= 0 {
				return errors.New("--lifetime must be positive")
			}
			request.Lifetime = durationpb.New(lifetime)
			if roles == "" {
				return nil
			}
			set, err := parseRoles(roles)
			request.Roles = set.proto()
			return err
		},
		RunE: env.withSession(queryTimeout, func(ctx context.Context, s *session, _ []string) error {
			// A lost reply leaves a ticket whose secret nobody has, so repeating the call is safe.
			reply, err := client.Call(ctx, s.api, s.api.CreateTicket, request)
			if err != nil {
				return err
			}
			env.notef("Ticket %s expires at %s. It is a secret, and is shown only once.", reply.GetTicket().GetId(), expiry(reply.GetTicket()))
			return env.show(message{reply}, [][]string{{reply.GetText()}})
		}),
	}
	cmd.Flags().DurationVar(&lifetime, "lifetime", 24*time.Hour, "how long the ticket is good for")
	cmd.Flags().Uint32Var(&request.MaxUses, "uses", 1, "how many nodes may use it, or 0 for any number")
	cmd.Flags().StringVar(&roles, "roles", "", "the roles that its nodes get; a reusable ticket can give only kw")
	cmd.Flags().BoolVar(&request.AutoApprove, "auto-approve", false, "let its nodes in without approval")
	completeFlag(cmd, "roles", completeRoles)
	return cmd
}

func expiry(ticket *pb.Ticket) string {
	return ticket.GetExpires().AsTime().Format(time.RFC3339)
}

func listTickets(ctx context.Context, s *session, _ []string) error {
	reply, err := client.Call(ctx, s.api, s.api.ListTickets, &pb.ListTicketsRequest{})
	if err != nil {
		return err
	}
	rows := [][]string{{"ID", "EXPIRES", "USES", "ROLES", "AUTO-APPROVE"}}
	for _, ticket := range reply.GetTickets() {
		uses := fmt.Sprintf("%d/%d", ticket.GetUses(), ticket.GetMaxUses())
		if ticket.GetMaxUses() == 0 {
			uses = fmt.Sprintf("%d/unlimited", ticket.GetUses())
		}
		rows = append(rows, []string{ticket.GetId(), expiry(ticket), uses, rolesOf(ticket.GetRoles()).String(), yesNo(ticket.GetAutoApprove())})
	}
	return s.env.show(messages(reply.GetTickets()), rows)
}

func revokeTickets(ctx context.Context, s *session, ids []string) error {
	var errs []error
	for _, id := range ids {
		_, err := client.Call(ctx, s.api, s.api.RevokeTicket, &pb.RevokeTicketRequest{Id: id})
		if err == nil {
			err = s.env.done("ticket %s is revoked", id)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
