package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileSize = 1 << 20
	// The parser's time and memory grow with the square of a file's depth or
	// length. This bounds both, far above what any real file needs.
	maxTokens = 4096
)

// readFile reads just enough of a file to tell that it is too large.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxFileSize+1))
}

// parse returns the root of the one YAML document in data, or nil if it is empty.
func (d *document) parse(data []byte) (ast.Node, error) {
	source, err := d.source(data)
	if err != nil {
		return nil, err
	}
	tokens, err := d.content(lexer.Tokenize(source))
	if err != nil || len(tokens) == 0 {
		return nil, err
	}
	// Repeated keys are left to mapping.decode, which knows their full names.
	file, err := parser.Parse(tokens, 0, parser.AllowDuplicateMapKey())
	if err != nil {
		return nil, d.syntaxError(source, err)
	}
	return file.Docs[0].Body, nil
}

// content drops comments, directives and document markers. It looks for a second
// document itself, since the parser ignores all that follows an empty one.
func (d *document) content(all token.Tokens) (token.Tokens, error) {
	var kept token.Tokens
	directiveLine, ended := 0, false
	for _, t := range all {
		switch line := t.Position.Line; {
		case t.Type == token.CommentType || line == directiveLine:
		case t.Type == token.DirectiveType && len(kept) == 0:
			directiveLine = line
		case t.Type == token.DocumentHeaderType || t.Type == token.DocumentEndType:
			ended = len(kept) > 0
		case ended:
			return nil, d.errorf(line, "a second YAML document starts here; the file must hold only one")
		case len(kept) == maxTokens:
			return nil, d.errorf(line, "the file is too long or too deeply nested; the limit is %d keys, values and marks", maxTokens)
		default:
			kept = append(kept, t)
		}
	}
	return kept, nil
}

// source returns data as printable UTF-8 with Unix line ends.
func (d *document) source(data []byte) (string, error) {
	if len(data) > maxFileSize {
		line := 1 + strings.Count(string(data[:maxFileSize]), "\n")
		return "", d.errorf(line, "the file passes its limit of 1 MiB here")
	}
	source, _, err := transform.String(encoding.BOMOverride(encoding.UTF8.NewDecoder()), string(data))
	if err != nil {
		return "", fmt.Errorf("%s: %w", d.name, err)
	}
	source = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source)
	if i := strings.IndexFunc(source, func(r rune) bool { return unicode.IsControl(r) && r != '\n' && r != '\t' }); i >= 0 {
		return "", d.errorf(1+strings.Count(source[:i], "\n"), "found a control character; the file must be YAML text in UTF-8")
	}
	return source, nil
}

func (d *document) syntaxError(source string, err error) error {
	syntax, ok := errors.AsType[yaml.Error](err)
	if !ok || syntax.GetToken() == nil {
		return fmt.Errorf("%s: %w", d.name, err)
	}
	line := syntax.GetToken().Position.Line
	if lines := strings.Split(source, "\n"); line >= 1 && line <= len(lines) {
		if strings.HasPrefix(strings.TrimLeft(lines[line-1], " "), "\t") {
			return d.errorf(line, "this line is indented with a tab; YAML needs spaces")
		}
		if strings.Contains(lines[line-1], "\u00a0") {
			return d.errorf(line, "this line holds a no-break space, as pasted text often does; YAML needs plain spaces")
		}
	}
	return d.errorf(line, "this is not valid YAML: %.200s", strings.Join(strings.Fields(syntax.GetMessage()), " "))
}

func lineOf(n ast.Node) int { return n.GetToken().Position.Line }
