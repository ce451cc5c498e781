package rpc

import (
	"cmp"
	"net"

	"google.golang.org/grpc/credentials"

	"metropolis.local/metropolis/internal/trust/identity"
)

// identifying is TLS that names the caller once for each connection, since checking a certificate
// costs more than most calls do. Whether that caller still counts is asked at every call.
type identifying struct {
	credentials.TransportCredentials
	own *identity.Credentials
}

// identified is the credentials.AuthInfo of a connection that identifying has accepted.
type identified struct {
	credentials.TLSInfo
	caller identity.Caller
}

func (i identifying) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := i.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	session, _ := info.(credentials.TLSInfo)
	chain := session.State.PeerCertificates
	return conn, identified{session, identity.Identify(chain, cmp.Or(identity.Pinned(chain, i.own.Pin), i.own.Authority))}, nil
}
