package config

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?$`)

// parseSize reads a number of bytes. As in Kubernetes, 4Gi is binary and 4G is decimal.
func parseSize(value string) (int64, error) {
	match := sizePattern.FindStringSubmatch(value)
	if match == nil {
		return 0, fmt.Errorf("%s is not a size such as 4Gi or 512Mi", quote(value))
	}
	size, err := strconv.ParseFloat(match[1], 64)
	if unit := match[2]; unit != "" {
		base := 1000.0
		if match[3] == "i" {
			base = 1024
		}
		size *= math.Pow(base, float64(strings.Index(" KMGT", unit)))
	}
	if err != nil || size > 1<<53 {
		return 0, fmt.Errorf("%s is too large", quote(value))
	}
	return int64(math.Round(size)), nil
}

func formatSize(size int64) string {
	unit := ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti"} {
		if size == 0 || size%1024 != 0 {
			break
		}
		size, unit = size/1024, next
	}
	return strconv.FormatInt(size, 10) + unit
}

func parseDuration(value string) (time.Duration, error) {
	d, err := time.ParseDuration(value)
	if err != nil {
		return 0, fmt.Errorf("%s is not a duration such as 720h or 1h30m; the units are h, m and s", quote(value))
	}
	return d, nil
}

// formatDuration gives 720h where Duration.String gives 720h0m0s.
func formatDuration(d time.Duration) string {
	s := d.String()
	if strings.HasSuffix(s, "m0s") {
		s = strings.TrimSuffix(s, "0s")
	}
	if strings.HasSuffix(s, "h0m") {
		s = strings.TrimSuffix(s, "0m")
	}
	return s
}

// quote makes a user's text safe and short enough for an error message.
func quote(value string) string {
	if runes := []rune(value); len(runes) > 64 {
		return strconv.Quote(string(runes[:64])) + "..."
	}
	return strconv.Quote(value)
}
