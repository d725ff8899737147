"""A course in writing kernels: exercises that mark themselves, their notebooks, and grading. See docs/course.md."""

from gpulab.course.exercise import Budget, Exercise
from gpulab.course.grading import grade
from gpulab.course.lesson import Lesson, open_lessons
from gpulab.course.marking import Result, mark
