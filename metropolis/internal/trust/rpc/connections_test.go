package rpc

import (
	"errors"
	"io"
	"net"
	"testing"
)

func TestAnAddressHasOnlyItsShareOfConnections(t *testing.T) {
	check := func(conn net.Conn, err error) net.Conn {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer inner.Close()
	listener := LimitConnections(inner)
	dial := func(from string) net.Conn {
		return check((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", inner.Addr().String()))
	}
	// admit connects from an address, and checks that this is the next connection to be accepted.
	admit := func(from string) net.Conn {
		t.Helper()
		ours, theirs := dial(from), check(listener.Accept())
		if ours.LocalAddr().String() != theirs.RemoteAddr().String() {
			t.Fatalf("accepted %s instead of %s", theirs.RemoteAddr(), ours.LocalAddr())
		}
		return theirs
	}

	var last net.Conn
	for range maxConnectionsPerSource {
		last = admit("127.0.0.1")
	}
	excess := dial("127.0.0.1")
	admit("127.0.0.2")
	if _, err := excess.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the connection past the limit read %v", err)
	}

	// Closing twice frees one place.
	last.Close()
	last.Close()
	admit("127.0.0.1")
	dial("127.0.0.1")
	admit("127.0.0.2")
}
