// Package logind is as much of systemd's login manager, and of its D-Bus, as the kubelet's graceful
// shutdown needs. The kubelet has no other way to hear that its node is going down.
//
//	kubelet ── Inhibit ─────────────► a pipe's write end
//	        ── AddMatch ────────────►
//	        ◄─ PrepareForShutdown ─── Shutdown, which then waits for the pipe to close
package logind

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"

	"metropolis.local/pkg/event"
)

// maxDelay is above any that a kubelet asks for, or it would try to reconfigure systemd.
const maxDelay = 24 * time.Hour

// Listen returns a socket for [Bus.Serve] that only its owner can use.
func Listen(socket string) (*net.UnixListener, error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(socket, 0o600); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Env is the variable that has a process take socket for the system bus.
func Env(socket string) string { return "DBUS_SYSTEM_BUS_ADDRESS=unix:path=" + socket }

// A Bus serves a kubelet. The zero value is ready.
type Bus struct {
	// inhibitor is the client that holds a lock and listens for the signal, or nil.
	inhibitor event.Value[*client]
}

type client struct {
	conn *net.UnixConn
	// lock ends once the client has closed its end, or has died.
	lock *os.File
}

// Serve answers until ctx ends, and closes l.
func (b *Bus) Serve(ctx context.Context, l *net.UnixListener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer func() { _ = l.Close() }()
	context.AfterFunc(ctx, func() { _ = l.SetDeadline(time.Now()) })
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		clients.Go(func() {
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			c := &client{conn: conn}
			_ = b.converse(c) // The kubelet logs what goes wrong, and connects again.
			b.inhibitor.Update(func(now *client) *client {
				if now == c {
					return nil
				}
				return now
			})
			_, _ = conn.Close(), c.lock.Close()
		})
	}
}

// Shutdown has the kubelet stop its pods, and returns once it has. If none listens, that is at once.
func (b *Bus) Shutdown(ctx context.Context) error {
	c := b.inhibitor.Get()
	if c == nil {
		return nil
	}
	err := c.send(dbus.TypeSignal, map[dbus.HeaderField]dbus.Variant{
		dbus.FieldPath:      dbus.MakeVariant(dbus.ObjectPath("/org/freedesktop/login1")),
		dbus.FieldInterface: dbus.MakeVariant("org.freedesktop.login1.Manager"),
		dbus.FieldMember:    dbus.MakeVariant("PrepareForShutdown"),
	}, true)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = c.lock.Close() })()
	_, err = io.Copy(io.Discard, c.lock)
	return cmp.Or(ctx.Err(), err)
}

func (b *Bus) converse(c *client) error {
	in := bufio.NewReader(c.conn)
	if err := authenticate(in, c.conn); err != nil {
		return err
	}
	for {
		call, err := dbus.DecodeMessage(in)
		if err != nil {
			return err
		}
		reply := map[dbus.HeaderField]dbus.Variant{dbus.FieldReplySerial: dbus.MakeVariant(call.Serial())}
		switch member := call.Headers[dbus.FieldMember].Value(); {
		case member == "Hello":
			err = c.send(dbus.TypeMethodReply, reply, ":1.1")
		case member == "Get" && slices.Contains(call.Body, any("InhibitDelayMaxUSec")):
			err = c.send(dbus.TypeMethodReply, reply, dbus.MakeVariant(uint64(maxDelay.Microseconds())))
		case member == "Inhibit" && c.lock == nil:
			err = c.inhibit(reply)
		case member == "AddMatch" && c.lock != nil:
			b.inhibitor.Set(c)
			err = c.send(dbus.TypeMethodReply, reply)
		default:
			reply[dbus.FieldErrorName] = dbus.MakeVariant("org.freedesktop.DBus.Error.UnknownMethod")
			err = c.send(dbus.TypeError, reply, fmt.Sprintf("this bus serves only a kubelet's shutdown, and not %v", member))
		}
		if err != nil {
			return err
		}
	}
}

// authenticate lets in whoever could open the socket.
func authenticate(in *bufio.Reader, out io.Writer) error {
	for {
		line, err := in.ReadString('\n')
		if err != nil {
			return err
		}
		answer := "REJECTED EXTERNAL"
		switch line = strings.Trim(line, "\x00\r\n"); {
		case line == "BEGIN":
			return nil
		case line == "NEGOTIATE_UNIX_FD":
			answer = "AGREE_UNIX_FD"
		case strings.HasPrefix(line, "AUTH EXTERNAL"):
			answer = "OK " + strings.Repeat("0", 32) // the server's ID
		}
		if _, err := io.WriteString(out, answer+"\r\n"); err != nil {
			return err
		}
	}
}

func (c *client) inhibit(reply map[dbus.HeaderField]dbus.Variant) error {
	ours, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	c.lock, reply[dbus.FieldUnixFDs] = ours, dbus.MakeVariant(uint32(1))
	return errors.Join(c.send(dbus.TypeMethodReply, reply, dbus.UnixFD(theirs.Fd())), theirs.Close())
}

func (c *client) send(kind dbus.Type, headers map[dbus.HeaderField]dbus.Variant, body ...any) error {
	if len(body) > 0 {
		headers[dbus.FieldSignature] = dbus.MakeVariant(dbus.SignatureOf(body...))
	}
	var encoded bytes.Buffer
	fds, err := (&dbus.Message{Type: kind, Headers: headers, Body: body}).EncodeToWithFDs(&encoded, binary.LittleEndian)
	if err != nil {
		return err
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err = c.conn.WriteMsgUnix(encoded.Bytes(), rights, nil)
	return err
}
