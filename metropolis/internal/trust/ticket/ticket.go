// Package ticket reads and writes the strings that let a machine or a user join a cluster.
//
// A ticket is a prefix with its format version, then base32 of a TicketText and its CRC-32. Base32
// survives a change of letter case and a double click, and the checksum tells a ticket that was cut
// short from one that the cluster refuses. An invitation differs only in its prefix.
package ticket

import (
	"encoding/base32"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net/netip"
	"strings"

	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// maxLength is ten times that of a ticket with seven seeds.
const maxLength = 4096

var encoding = base32.StdEncoding.WithPadding(base32.NoPadding)

// kind is one of the two strings.
type kind struct{ family, article, noun string }

func ticket() kind     { return kind{"metroticket", "a", "ticket"} }
func invitation() kind { return kind{"metroinvite", "an", "invitation"} }

func (k kind) prefix() string { return k.family + "1_" }

// Format returns the ticket's string.
func Format(t *storedv1.TicketText) (string, error) { return ticket().format(t) }

// FormatInvitation returns the invitation's string.
func FormatInvitation(t *storedv1.TicketText) (string, error) { return invitation().format(t) }

// Parse reads a ticket as people paste it: white space, quotes around it and letter case do not
// matter. Its errors never quote the ticket, which is a secret.
func Parse(text string) (*storedv1.TicketText, error) { return ticket().parse(text) }

// ParseInvitation is Parse for an invitation.
func ParseInvitation(text string) (*storedv1.TicketText, error) { return invitation().parse(text) }

// Resembles reports whether text is meant as a ticket or an invitation, be it whole or not.
func Resembles(text string) bool {
	text = clean(text)
	return strings.HasPrefix(text, ticket().family) || strings.HasPrefix(text, invitation().family)
}

func clean(text string) string {
	return strings.ToLower(strings.Trim(strings.Join(strings.Fields(text), ""), "\ufeff\"'"))
}

func (k kind) format(t *storedv1.TicketText) (string, error) {
	body, err := proto.Marshal(t)
	if err != nil {
		return "", err
	}
	body = binary.BigEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	return k.prefix() + strings.ToLower(encoding.EncodeToString(body)), nil
}

func (k kind) parse(text string) (*storedv1.TicketText, error) {
	if len(text) > maxLength {
		return nil, fmt.Errorf("not %s %s: it is over %d bytes long", k.article, k.noun, maxLength)
	}
	text = clean(text)
	if !strings.HasPrefix(text, k.family) {
		return nil, fmt.Errorf("not %s %s: one starts with %q", k.article, k.noun, k.prefix())
	}
	head, encoded, whole := strings.Cut(text, "_")
	if whole && head+"_" != k.prefix() {
		return nil, fmt.Errorf("the %s is from a newer release of Metropolis", k.noun)
	}

	var t storedv1.TicketText
	data, err := encoding.DecodeString(strings.ToUpper(encoded))
	end := len(data) - crc32.Size
	if err != nil || end < 0 || binary.BigEndian.Uint32(data[end:]) != crc32.ChecksumIEEE(data[:end]) ||
		proto.Unmarshal(data[:end], &t) != nil {
		return nil, fmt.Errorf("the %s is cut short or mistyped: copy it again", k.noun)
	}
	if len(t.GetSeeds()) == 0 || len(t.GetSecret()) == 0 || len(t.GetAuthorityHash()) == 0 {
		return nil, fmt.Errorf("the %s lacks its cluster's address, its CA or its secret", k.noun)
	}
	for _, seed := range t.GetSeeds() {
		if _, err := netip.ParseAddr(seed); err != nil {
			return nil, fmt.Errorf("the %s holds a bad address: %w", k.noun, err)
		}
	}
	return &t, nil
}
