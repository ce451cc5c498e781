package client

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
)

const (
	curatorPort = "7835"
	nodePort    = "7837"

	// The names in the certificates of all curators and of all nodes.
	curatorName = "curator.metropolis.local"
	anyNodeName = "node.metropolis.local"

	// answerTimeout is how long a peer may stay silent before it counts as frozen.
	answerTimeout = 5 * time.Second
)

var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// hostPort checks an endpoint, and adds the default port if it has none.
func hostPort(endpoint, defaultPort string) (string, error) {
	host, port, err := net.SplitHostPort(endpoint)
	if err != nil {
		host, port = endpoint, defaultPort
	}
	_, notIP := netip.ParseAddr(host)
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 || (notIP != nil && !hostName.MatchString(host)) {
		return "", fmt.Errorf("%q is no endpoint: give an IP address or a host name, and optionally a port", endpoint)
	}
	return net.JoinHostPort(host, port), nil
}

// dial reconnects eagerly, because callers are often waiting for a node to boot.
func dial(address string, config *tls.Config) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.3, Jitter: 0.2, MaxDelay: 100 * time.Millisecond},
			MinConnectTimeout: answerTimeout,
		}))
}
