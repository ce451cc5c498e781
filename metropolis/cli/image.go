package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func newImageCommand(env *environment) *cobra.Command {
	var name string
	load := &cobra.Command{
		Use:   "load FILE [NODE...]",
		Short: "Copy the images of a Docker or OCI archive to workers, by default to all",
		Long:  "The archive may be compressed with gzip or zstd. Its images are never garbage collected.",
		Args:  arguments(1, unlimited),
		RunE: env.withSession(0, func(ctx context.Context, s *session, args []string) error {
			return s.loadImages(ctx, args[0], name, args[1:])
		}),
		ValidArgsFunction: byPosition(completeFiles, env.completeNodes),
	}
	load.Flags().StringVar(&name, "name", "", "the image's name, if the archive gives none")
	return group("image", "Put container images on nodes", load)
}

func (s *session) loadImages(ctx context.Context, path, name string, nodes []string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a plain file; give a tar archive, such as `docker save -o FILE` writes", path)
	}
	targets, err := s.selectWorkers(ctx, nodes)
	if err != nil {
		return err
	}
	var loaded []string
	for target := range targets.pending() {
		var names []string
		if names, target.err = s.loadImage(ctx, target.node, path, name); target.err == nil {
			loaded = names
		}
	}
	return s.env.report(targets, "holds "+strings.Join(loaded, ", "))
}

// selectWorkers looks up names, or if there are none, lists all workers.
func (s *session) selectWorkers(ctx context.Context, names []string) (outcomes, error) {
	ctx, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	if len(names) > 0 {
		return s.selectNodes(ctx, names)
	}
	nodes, err := s.nodes(ctx)
	var workers outcomes
	for _, node := range nodes {
		if holds(node, kubernetesWorker) {
			workers = append(workers, &outcome{name: node.GetName(), node: node})
		}
	}
	if err == nil && len(workers) == 0 {
		err = errors.New("the cluster has no KubernetesWorker to hold images")
	}
	return workers, err
}

func (s *session) loadImage(ctx context.Context, target *pb.Node, path, name string) ([]string, error) {
	if dead(target) {
		return nil, errors.New("its heartbeats have stopped; load the file again when it is back")
	}
	archive, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = archive.Close() }()
	node, err := client.DialNode(s.creds, target.GetStatus().GetExternalAddress(), target.GetId())
	if err != nil {
		return nil, err
	}
	defer func() { _ = node.Close() }()
	stream, err := node.LoadImage(ctx)
	if err != nil {
		return nil, err
	}
	err = s.env.upload(archive, "Sending to "+target.GetName(), func(data []byte) error {
		return stream.Send(&pb.LoadImageRequest{Name: name, Data: data})
	})
	if err != nil {
		return nil, err
	}
	defer s.env.clearProgress()
	s.env.progressf("Unpacking on %s", target.GetName())
	reply, err := stream.CloseAndRecv()
	return reply.GetNames(), err
}
