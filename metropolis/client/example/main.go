// Example lists a cluster's nodes, and makes a worker of each that has no role.
//
//	go run . ~/.config/metroctl/contexts/prod 192.0.2.11 192.0.2.12
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: example CONTEXT-DIRECTORY CURATOR...")
	}
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func run(dir string, curators []string) error {
	creds, err := readCredentials(dir)
	if err != nil {
		return err
	}
	cluster, err := client.Open(creds, client.Options{Directory: client.Directory{Endpoints: curators}})
	if err != nil {
		return err
	}
	defer cluster.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	nodes, err := cluster.AllNodes(ctx)
	if err != nil {
		return err
	}
	for _, node := range nodes {
		fmt.Println(node.GetId(), node.GetName())
		if roles := node.GetRoles(); roles.GetConsensusMember() != nil || roles.GetKubernetesWorker() != nil {
			continue
		}
		if _, err := client.Call(ctx, cluster, cluster.UpdateNodeRoles, &pb.UpdateNodeRolesRequest{
			Node:             &pb.NodeSelector{By: &pb.NodeSelector_Id{Id: node.GetId()}},
			KubernetesWorker: new(true),
		}); err != nil {
			return fmt.Errorf("%s: %w", node.GetName(), err)
		}
	}
	return nil
}

func readCredentials(dir string) (client.Credentials, error) {
	key, keyErr := os.ReadFile(filepath.Join(dir, "key.pem"))
	certificate, certificateErr := os.ReadFile(filepath.Join(dir, "certificate.pem"))
	authority, authorityErr := os.ReadFile(filepath.Join(dir, "authority.pem"))
	if err := errors.Join(keyErr, certificateErr, authorityErr); err != nil {
		return client.Credentials{}, err
	}
	return client.ParseCredentials(key, certificate, authority)
}
