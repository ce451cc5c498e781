package connections

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"syscall"
)

// CloseRefused has the Tracker that serves at socket close each connection whose groups are refused,
// and returns once it has. An apiserver that does not run has none.
func CloseRefused(ctx context.Context, socket string, refused func(groups []string) bool) error {
	client := &http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	var listings []listing
	err := call(ctx, client, http.MethodGet, nil, &listings)
	var ids []uint64
	for _, l := range listings {
		if refused(l.Groups) {
			ids = append(ids, l.ID)
		}
	}
	if len(ids) > 0 {
		err = call(ctx, client, http.MethodDelete, ids, nil)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("closing the apiserver's refused connections: %w", err)
	}
	return nil
}

func call(ctx context.Context, client *http.Client, method string, ids []uint64, reply *[]listing) error {
	body, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://apiserver/", bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	switch {
	case response.StatusCode != http.StatusOK:
		return errors.New(response.Status)
	case reply != nil:
		return json.NewDecoder(response.Body).Decode(reply)
	}
	return nil
}
