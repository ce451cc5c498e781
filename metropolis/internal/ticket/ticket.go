// Package ticket reads and writes the string that lets a machine join a cluster.
//
// A ticket is a prefix with its format version, then base32 of a TicketText and its CRC-32. Base32
// survives a change of letter case and a double click, and the checksum tells a ticket that was cut
// short from one that the cluster refuses.
package ticket

import (
	"encoding/base32"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"strings"

	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

const (
	family = "metroticket"
	prefix = family + "1_"
	// maxLength is ten times that of a ticket with seven seeds.
	maxLength = 4096
)

var encoding = base32.StdEncoding.WithPadding(base32.NoPadding)

// Format returns the ticket's string.
func Format(t *storedv1.TicketText) (string, error) {
	body, err := proto.Marshal(t)
	if err != nil {
		return "", err
	}
	body = binary.BigEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	return prefix + strings.ToLower(encoding.EncodeToString(body)), nil
}

// Parse reads a ticket as people paste it: white space, quotes around it and letter case do not
// matter. Its errors never quote the ticket, which is a secret.
func Parse(text string) (*storedv1.TicketText, error) {
	if len(text) > maxLength {
		return nil, fmt.Errorf("not a ticket: it is over %d bytes long", maxLength)
	}
	text = strings.ToLower(strings.Trim(strings.Join(strings.Fields(text), ""), "\ufeff\"'"))
	if !strings.HasPrefix(text, family) {
		return nil, fmt.Errorf("not a ticket: one starts with %q", prefix)
	}
	head, encoded, whole := strings.Cut(text, "_")
	if whole && head+"_" != prefix {
		return nil, errors.New("the ticket is from a newer release of Metropolis")
	}

	var t storedv1.TicketText
	data, err := encoding.DecodeString(strings.ToUpper(encoded))
	end := len(data) - crc32.Size
	if err != nil || end < 0 || binary.BigEndian.Uint32(data[end:]) != crc32.ChecksumIEEE(data[:end]) ||
		proto.Unmarshal(data[:end], &t) != nil {
		return nil, errors.New("the ticket is cut short or mistyped: copy it again")
	}
	if len(t.GetSeeds()) == 0 || len(t.GetSecret()) == 0 || len(t.GetAuthorityHash()) == 0 {
		return nil, errors.New("the ticket lacks its cluster's address, its CA or its secret")
	}
	for _, seed := range t.GetSeeds() {
		if _, err := netip.ParseAddr(seed); err != nil {
			return nil, fmt.Errorf("the ticket holds a bad address: %w", err)
		}
	}
	return &t, nil
}
