// Balance is tinylb as a program of its own, so that it can be measured like HAProxy.
//
//	balance BACKEND 3<LISTENER
package main

import (
	"context"
	"log"
	"math"
	"net"
	"os"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	"metropolis.local/pkg/tinylb"
)

func main() {
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	if err != nil || len(os.Args) != 2 {
		log.Fatal("usage: balance BACKEND 3<LISTENER")
	}
	balancer := &tinylb.Balancer{Backends: new(event.Value[[]tinylb.Backend]), MaxClients: math.MaxUint16}
	balancer.Backends.Set([]tinylb.Backend{{Name: "backend", Address: os.Args[1]}})
	log.Fatal(supervisor.New(logtree.New()).Run(context.Background(), func(ctx context.Context) error {
		return supervisor.Fatal(balancer.Serve(ctx, listener))
	}))
}
