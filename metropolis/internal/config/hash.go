package config

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

// hashComment is how a file says which settings it was printed from.
var hashComment = regexp.MustCompile(`(?im)^[ \t]*#[ \t]*settings-hash:[ \t]*([0-9a-f]+)`)

// Hash identifies settings by how they differ from the defaults, so a release that adds a key does not
// change it. It tells nothing of a password but whether a file spells one out.
func Hash(s *pb.ClusterSettings) string {
	hash := sha256.New()
	for _, change := range Diff(Default(), s) {
		fmt.Fprintf(hash, "%q %q\n", change.Key, change.New)
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

// HashComment returns the line with which a file of the cluster's settings begins.
func HashComment(s *pb.ClusterSettings) string {
	return fmt.Sprintf("# settings-hash: %s (keep this line, and `cluster config set` notices changes made meanwhile)\n", Hash(s))
}

// An Edit is a cluster file that is meant to replace a cluster's settings.
type Edit struct {
	Settings *pb.ClusterSettings
	// base is the hash of the settings that the file was printed from, if it has one.
	base string
}

// LoadEdit is Load for a file that is to replace current, and may have a HashComment.
func LoadEdit(path string, current *pb.ClusterSettings) (Edit, error) {
	data, err := readFile(path)
	if err != nil {
		return Edit{}, err
	}
	settings, err := parse(path, data, current)
	if err != nil {
		return Edit{}, err
	}
	edit := Edit{Settings: settings}
	source, err := (&document{name: path}).source(data)
	if match := hashComment.FindStringSubmatch(source); match != nil {
		edit.base = strings.ToLower(match[1])
	}
	return edit, err
}

// Conflicts reports whether the edit would undo a change that its author has not seen. A file that was
// printed and never edited has no conflict: to go back is what it is for.
func (e Edit) Conflicts(current *pb.ClusterSettings) bool {
	now, edited := Hash(HidePasswords(current)), Hash(e.Settings)
	return e.base != "" && e.base != now && e.base != edited && edited != now
}
