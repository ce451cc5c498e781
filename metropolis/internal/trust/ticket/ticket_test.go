package ticket

import (
	"bytes"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

const family, prefix = "metroticket", "metroticket1_"

func example() *storedv1.TicketText {
	return &storedv1.TicketText{AuthorityHash: bytes.Repeat([]byte{7}, 32), Seeds: []string{"10.0.0.1", "10.0.0.2"}, Secret: []byte("the secret")}
}

func format(t testing.TB, ticket *storedv1.TicketText) string {
	text, err := Format(ticket)
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestAsPasted(t *testing.T) {
	text := format(t, example())
	for _, pasted := range []string{
		text, text + "\n", " \t" + text + "\r\n", "\ufeff" + text, `"` + text + `"`, "'" + text + "'\n",
		strings.ToUpper(text), text[:40] + "\n  " + text[40:], "\u00a0" + text,
	} {
		if got, err := Parse(pasted); err != nil || !proto.Equal(got, example()) {
			t.Errorf("%q: got %v, %v", pasted, got, err)
		}
	}
}

func TestRefusalsNameTheCauseAndNotTheTicket(t *testing.T) {
	text := format(t, example())
	body := strings.TrimPrefix(text, prefix)
	noSecret, badSeed := example(), example()
	noSecret.Secret, badSeed.Seeds = nil, []string{"nowhere"}
	causes := map[string]string{
		"": "not a ticket", body: "not a ticket", strings.Repeat(text, 100): "bytes long", family + "2_" + body: "newer release",
		format(t, noSecret): "lacks", format(t, badSeed): "bad address", text + text: "mistyped", family + "1" + body: "mistyped",
	}
	for end := len(family); end < len(text); end++ {
		causes[text[:end]] = "cut short"
	}
	for at := len(prefix); at < len(text)-1; at++ { // The last letter has bits to spare.
		if text[at] != 'x' {
			causes[text[:at]+"x"+text[at+1:]] = "mistyped"
		}
	}
	for bad, cause := range causes {
		_, err := Parse(bad)
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Fatalf("%q: got %v, want %q", bad, err, cause)
		}
		for at := range len(body) - 8 {
			if message := strings.ToLower(err.Error()); strings.Contains(message, body[at:at+8]) || strings.Contains(message, "the secret") {
				t.Fatalf("%q quotes the ticket", err)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(format(f, example()))
	f.Add(prefix)
	f.Add(prefix + "aaaaaaa")
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(format(t, parsed)); err != nil || !proto.Equal(again, parsed) {
			t.Errorf("%v came back as %v, %v", parsed, again, err)
		}
	})
}
